// Package inspect tests the commands that look at a node, such as explain, status and doctor, as an operator
// runs them. Package scenario holds explain to the packets of every scenario.
package inspect

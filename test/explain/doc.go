// Package explain tests the explain, status, doctor and render commands as an
// operator runs them. Package scenario holds explain to the packets of every scenario.
package explain

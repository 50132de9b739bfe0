// Package vm holds the tests that need what a developer's kernel may lack: IPVS
// and SCTP sockets. They have the build tag vm. "make test-oldkernel" runs them,
// and the other real-kernel tests, on Debian's kernel under qemu; see run.sh.
package vm

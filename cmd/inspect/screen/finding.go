package screen

import "fmt"

// Finding is one fault, and what is known of its cause.
type Finding struct {
	// Seen is the evidence. It names a cause only if the evidence leaves no other.
	Seen string `json:"seen"`
	// Causes lists the possible causes, if Seen does not name one.
	Causes []string `json:"causes,omitempty"`
	// Next is a command that narrows them down, ready to paste.
	Next string `json:"next,omitempty"`
}

// Rows lays a finding out in two columns, with a label in the first.
func (f Finding) Rows(label Cell) []Row {
	rows := []Row{{label, Plain.Text(f.Seen)}}
	lead := "could be: "
	for _, cause := range f.Causes {
		rows = append(rows, Row{Blank, Plain.Text(lead + cause)})
		lead = "      or: "
	}
	if f.Next != "" {
		rows = append(rows, Row{Blank, Heading.Text("next: " + f.Next)})
	}
	return rows
}

// Sockets returns the command that lists a pod's listening sockets. It uses a debug container, since the pod's own
// image may have no tools.
func Sockets(namespace, pod string) string {
	return fmt.Sprintf("kubectl -n %s debug -it %s --image=busybox -- netstat -lntu", namespace, pod)
}

// OnNode wraps a command so that it runs in a node's network namespace. If the node is not known, it returns the
// command as it is, for the user to run where they are.
func OnNode(node, command string) string {
	if node == "" {
		return command
	}
	return fmt.Sprintf("kubectl debug node/%s -it --profile=netadmin --image=nicolaka/netshoot -- %s", node, command)
}

package screen

import "fmt"

// Finding is one fault, and what is known of its cause.
type Finding struct {
	// Seen is the evidence. It names a cause only if the evidence leaves no other.
	Seen string `json:"seen"`
	// Causes lists what could explain it otherwise.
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

// Sockets is the command that lists what a pod listens on, whatever its image has.
func Sockets(namespace, pod string) string {
	return fmt.Sprintf("kubectl -n %s debug -it %s --image=busybox -- netstat -lntu", namespace, pod)
}

// OnNode is the command that runs another in a node's network. Without a name, the node is the reader's own.
func OnNode(node, command string) string {
	if node == "" {
		return command
	}
	return fmt.Sprintf("kubectl debug node/%s -it --profile=netadmin --image=nicolaka/netshoot -- %s", node, command)
}

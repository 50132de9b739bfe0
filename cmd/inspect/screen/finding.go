package screen

import "strings"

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
	blank := Plain.Text("")
	rows := []Row{{label, Plain.Text(f.Seen)}}
	lead := "could be: "
	for _, cause := range f.Causes {
		rows = append(rows, Row{blank, Plain.Text(lead + cause)})
		lead = strings.Repeat(" ", len(lead)-len("or: ")) + "or: "
	}
	if f.Next != "" {
		rows = append(rows, Row{blank, Heading.Text("next: " + f.Next)})
	}
	return rows
}

package screen

import (
	"encoding/json"
	"fmt"
)

// EnvelopeFormat is the value of --output that asks for an [Envelope].
const EnvelopeFormat = "envelope"

// Envelope is one report in both of its forms, written as one line of JSON.
// The kubectl plugin compares nodes by Facts and shows Text, so it needs none
// of the code that makes reports, which builds only for Linux.
type Envelope struct {
	// Good is false if the command exits with status 2.
	Good   bool            `json:"good"`
	Report json.RawMessage `json:"report"`
	Text   string          `json:"text"`
	// Facts is nil for a report that cannot be compared.
	Facts *Facts `json:"facts,omitempty"`
}

// Facts is the part of a report that healthy nodes have in common, in any order.
type Facts struct {
	Exact []string `json:"exact"`
	// Messages may hold what is particular to a node, such as its name and addresses.
	Messages []string `json:"messages"`
}

// Add adds an exact fact.
func (f *Facts) Add(parts ...any) { f.Exact = append(f.Exact, fmt.Sprintln(parts...)) }

// AddMessage adds a message.
func (f *Facts) AddMessage(parts ...any) { f.Messages = append(f.Messages, fmt.Sprintln(parts...)) }

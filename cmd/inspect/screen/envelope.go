package screen

import (
	"encoding/json"
	"fmt"
)

// EnvelopeFormat is the value of --output that asks for an [Envelope].
const EnvelopeFormat = "envelope"

// Envelope is how a command on a node answers the kubectl plugin: one line of JSON that has the report both as data and
// as text. The plugin groups nodes by Facts, and shows Text. So it needs none of the code that makes reports, which
// builds only for Linux.
type Envelope struct {
	// Good is false if the command exits with status 2.
	Good   bool            `json:"good"`
	Report json.RawMessage `json:"report"`
	Text   string          `json:"text"`
	// Facts is nil for a report that cannot be compared.
	Facts *Facts `json:"facts,omitempty"`
}

// Facts is the part of a report that should be the same on all healthy nodes. Order and repeats do not matter.
type Facts struct {
	Exact []string `json:"exact"`
	// Messages are compared only after the plugin has masked the node's name, addresses and numbers in them.
	Messages []string `json:"messages"`
}

// Add adds an exact fact.
func (f *Facts) Add(parts ...any) { f.Exact = append(f.Exact, fmt.Sprintln(parts...)) }

// AddMessage adds a message.
func (f *Facts) AddMessage(parts ...any) { f.Messages = append(f.Messages, fmt.Sprintln(parts...)) }

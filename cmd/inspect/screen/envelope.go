package screen

import "encoding/json"

// EnvelopeFormat is the value of --output that asks for an [Envelope].
const EnvelopeFormat = "envelope"

// Envelope is one report in both of its forms, written as one line of JSON.
// The kubectl plugin compares nodes by Report and shows Text, so it needs none
// of the code that makes reports, which builds only for Linux.
type Envelope struct {
	// Good is false if the command exits with status 2.
	Good   bool            `json:"good"`
	Report json.RawMessage `json:"report"`
	Text   string          `json:"text"`
}

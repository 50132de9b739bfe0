package lab

import (
	"encoding/json"
	"fmt"
	"regexp"
	"slices"
	"strings"
)

// Ruleset is what nft lists, one sorted line for each table, chain, rule, set
// and element. It leaves out what differs between two loads of the same rules:
// handles, generations, counts and expiry times.
type Ruleset []string

var (
	generation = regexp.MustCompile(`"frontends\.(\d+)"`)
	volatile   = regexp.MustCompile(`"(handle|packets|bytes|expires)": \d+`)
)

// Ruleset lists the host's nftables.
func (h *Host) Ruleset() (lines Ruleset) {
	h.t.Helper()
	text := volatile.ReplaceAllString(h.Run(Tool(h.t, "nft"), "-j", "list", "ruleset"), `"$1": 0`)
	if match := generation.FindStringSubmatch(text); match != nil {
		text = regexp.MustCompile(`("@?[a-z][^":]*)\.`+match[1]+`"`).ReplaceAllString(text, `$1"`)
	}
	var listing struct {
		Nftables []map[string]map[string]json.RawMessage
	}
	h.check(json.Unmarshal([]byte(text), &listing))

	rules := map[string]int{}
	for _, item := range listing.Nftables[1:] { // the first is about nft itself
		for kind, fields := range item {
			place := fmt.Sprintf("%s %s %s%s", fields["family"], fields["table"], fields["chain"], fields["name"])
			if kind == "rule" {
				rules[place]++
				place += fmt.Sprint(" #", rules[place])
			}
			if list, ok := fields["elem"]; ok {
				var elements []json.RawMessage
				h.check(json.Unmarshal(list, &elements))
				for _, e := range elements {
					lines = append(lines, fmt.Sprintf("element %s %s", place, e))
				}
				delete(fields, "elem")
			}
			lines = append(lines, fmt.Sprintf("%s %s %s", kind, place, fields))
		}
	}
	slices.Sort(lines)
	return lines
}

// Matching returns the lines that contain text.
func (r Ruleset) Matching(text string) Ruleset {
	return slices.DeleteFunc(slices.Clone(r), func(line string) bool { return !strings.Contains(line, text) })
}

// Want returns an error, with the first differences, unless r equals want.
func (r Ruleset) Want(want Ruleset) error {
	if slices.Equal(r, want) {
		return nil
	}
	return fmt.Errorf("the ruleset has %d lines, want %d\nmissing:\n%s\nunwanted:\n%s", len(r), len(want), want.notIn(r), r.notIn(want))
}

func (r Ruleset) notIn(other Ruleset) string {
	const most = 5
	lines := slices.DeleteFunc(slices.Clone(r), func(line string) bool {
		_, found := slices.BinarySearch(other, line)
		return found
	})
	return strings.Join(lines[:min(len(lines), most)], "\n")
}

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
// handles, generations, counts, expiry times, and what passing traffic has noted.
type Ruleset []string

// These start with literal text, which keeps them quick on a long listing.
var (
	generation   = regexp.MustCompile(`"frontends(\.\d+)"`)
	counts       = regexp.MustCompile(`"packets": \d+, "bytes": \d+`)
	trafficNotes = regexp.MustCompile(`^"(attempted|contacted|retried|reported|sampled|answered|priorities.*|tried|repeating|retry-.*|repeated)"$`)
	expiry       = regexp.MustCompile(`"expires": \d+`)
)

// NoMapUpdates is what nft --json before 1.1 says of a rule that writes to a map, which it then gives as text.
// 0.9.8 says it on its standard output.
const NoMapUpdates = "warning: stmt ops map have no json callback\n"

// Ruleset lists the host's nftables.
func (h *Host) Ruleset() (lines Ruleset) {
	h.t.Helper()
	text := strings.ReplaceAll(h.Run(Tool(h.t, "nft"), "-j", "list", "ruleset"), NoMapUpdates, "")
	text = expiry.ReplaceAllString(counts.ReplaceAllString(text, `"packets": 0`), `"expires": 0`)
	if match := generation.FindStringSubmatch(text); match != nil {
		text = withoutSuffix(text, match[1])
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
			if list, ok := fields["elem"]; ok && !trafficNotes.Match(fields["name"]) {
				var elements []json.RawMessage
				h.check(json.Unmarshal(list, &elements))
				for _, e := range elements {
					lines = append(lines, "element "+place+" "+string(e))
				}
			}
			delete(fields, "elem")
			delete(fields, "handle")
			lines = append(lines, fmt.Sprintf("%s %s %s", kind, place, fields))
		}
	}
	slices.Sort(lines)
	return lines
}

// poolElement matches an element that holds a pool's id. The groups are the family and the map.
var (
	poolElement = regexp.MustCompile(`^element ("\w+") \S+ "((?:outside-)?pools|(?:shared-)?(?:backends|buckets)|target-ports|branches)" `)
	poolHandle  = regexp.MustCompile(`"[ab][0-9a-f]{3}:[0-9a-f]+"`)
)

// WithoutHistory numbers the pools by their first frontends. Their ids depend on the order in which Services came.
func (r Ruleset) WithoutHistory() Ruleset {
	const idShift = 11
	type pool struct {
		family string
		id     uint32
	}
	parse := func(family, handle string) (_ pool, rest uint32) {
		var major, minor uint32
		_, _ = fmt.Sscanf(handle, `"%x:%x"`, &major, &minor) // poolHandle has matched
		return pool{family, (major<<16 | minor) >> idShift}, minor % (1 << idShift)
	}
	numbers := map[pool]int{}
	for _, line := range r {
		if match := poolElement.FindStringSubmatch(line); match != nil && strings.HasSuffix(match[2], "pools") {
			if p, _ := parse(match[1], poolHandle.FindString(line)); numbers[p] == 0 {
				numbers[p] = len(numbers) + 1
			}
		}
	}
	lines := slices.Clone(r)
	for i, line := range lines {
		if match := poolElement.FindStringSubmatch(line); match != nil {
			lines[i] = poolHandle.ReplaceAllStringFunc(line, func(handle string) string {
				p, rest := parse(match[1], handle)
				return fmt.Sprintf(`"pool %d, %x"`, numbers[p], rest)
			})
		}
	}
	slices.Sort(lines)
	return lines
}

// withoutSuffix cuts suffix from each JSON string that is not an IPv4 address.
func withoutSuffix(text, suffix string) string {
	parts := strings.Split(text, suffix+`"`)
	for i, part := range parts[:len(parts)-1] {
		if first := part[strings.LastIndexByte(part, '"')+1]; '0' <= first && first <= '9' {
			parts[i] += suffix
		}
	}
	return strings.Join(parts, `"`)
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

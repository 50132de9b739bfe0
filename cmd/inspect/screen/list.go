package screen

import (
	"fmt"
	"math"
	"strings"
)

// Limit returns how many items of a list to show, with or without --all.
func Limit(short int, all bool) int {
	if all {
		return math.MaxInt
	}
	return short
}

// Cut returns the first items and, if there are others, a row that counts them. That row starts with the cells in before.
func Cut[T any](items []T, limit int, what string, before ...Cell) ([]T, []Row) {
	if len(items)-1 <= limit { // one item too many takes no more room than the row that would count it
		return items, nil
	}
	more := Faint.Textf("and %d more %s (--all lists them)", len(items)-limit, what)
	return items[:limit], []Row{append(before, more)}
}

// List joins at most limit items, and counts the rest.
func List[T any](items []T, limit int) string {
	var names []string
	for _, item := range items[:min(len(items), limit)] {
		names = append(names, fmt.Sprint(item))
	}
	if len(items) > limit {
		return fmt.Sprintf("%s and %d more", strings.Join(names, ", "), len(items)-limit)
	}
	return strings.Join(names, ", ")
}

// GroupBy puts together the items that have the same key. Groups come in the order of their first items, so that the
// same input always gives the same report.
func GroupBy[T any, K comparable](items []T, key func(T) K) (groups [][]T) {
	index := map[K]int{}
	for _, item := range items {
		k := key(item)
		if _, known := index[k]; !known {
			index[k] = len(groups)
			groups = append(groups, nil)
		}
		groups[index[k]] = append(groups[index[k]], item)
	}
	return groups
}

// Distinct returns the names of some items, each once, in the order in which they first appear.
func Distinct[T any](items []T, name func(T) string) (names []string) {
	for _, alike := range GroupBy(items, name) {
		names = append(names, name(alike[0]))
	}
	return names
}

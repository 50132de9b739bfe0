package convert

import (
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

const (
	maxSlowStart = time.Hour
	maxWeight    = 100
	maxShares    = 16
	// minPercent is the smallest share above zero.
	minPercent = 0.01
)

func annotateService(s *model.Service, annotations map[string]string) {
	a := annotationReader{values: annotations}
	s.Balance = annotation(&a, model.BalanceAnnotation, "random or source-hash", parseBalance)
	s.Counted = annotation(&a, model.MetricsAnnotation, "true or false", parseBool)
	s.SlowStart = annotation(&a, model.SlowStartAnnotation, "a duration such as 30s, above 0 and at most 1h", parseSlowStart)
	s.Split = annotation(&a, model.SplitAnnotation, splitSyntax, parseSplit)
	s.Problems = append(s.Problems, a.problems...)
}

func annotateSlice(s *model.EndpointSlice, annotations map[string]string) {
	a := annotationReader{values: annotations}
	s.Weight = annotation(&a, model.WeightAnnotation, "a whole number from 0 to 100", parseWeight)
	s.Drained = s.Weight == 0 && annotations[model.WeightAnnotation] != "" && len(a.problems) == 0
	for _, p := range a.problems {
		p.Message = fmt.Sprintf("EndpointSlice %q: %s", s.Name.Name, p.Message)
		s.Problems = append(s.Problems, p)
	}
}

func parseBalance(text string) (model.Balance, bool) {
	b := model.Balance(text)
	return b, b == model.BalanceRandom || b == model.BalanceSourceHash
}

func parseBool(text string) (bool, bool) { return text == "true", text == "true" || text == "false" }

func parseSlowStart(text string) (time.Duration, bool) {
	d, err := time.ParseDuration(text)
	return d, err == nil && 0 < d && d <= maxSlowStart
}

func parseWeight(text string) (uint8, bool) {
	n, err := strconv.ParseUint(text, 10, 8)
	return uint8(n), err == nil && n <= maxWeight
}

var splitSyntax = fmt.Sprintf("a list such as web-canary-=5,web-next-=0.5 of at most %d different prefixes of pod names, "+
	"each with a percentage that is 0 or at least %v, and at most 100 in all", maxShares, minPercent)

var shareSyntax = regexp.MustCompile(`^\s*([a-z0-9][-.a-z0-9]*)\s*=\s*(\d+(?:\.\d+)?)\s*$`)

func parseSplit(text string) (split []model.Share, ok bool) {
	for entry := range strings.SplitSeq(text, ",") {
		parts := shareSyntax.FindStringSubmatch(entry)
		if parts == nil || len(split) == maxShares {
			return nil, false
		}
		prefix := strings.Clone(parts[1])
		percent, err := strconv.ParseFloat(parts[2], 64)
		repeated := slices.ContainsFunc(split, func(s model.Share) bool { return s.Prefix == prefix })
		if err != nil || repeated || 0 < percent && percent < minPercent {
			return nil, false
		}
		split = append(split, model.Share{Prefix: prefix, Percent: percent})
	}
	return split, model.PercentLeft(split) >= 0
}

// annotationReader collects the problems with one object's annotations.
type annotationReader struct {
	values   map[string]string
	problems []model.Problem
}

// annotation parses one annotation. It returns the zero value if that is unset or invalid. For an invalid one it also
// records a problem, in which want describes the valid values.
func annotation[T any](a *annotationReader, key, want string, parse func(string) (T, bool)) (unset T) {
	text := a.values[key]
	if text == "" {
		return unset
	}
	if value, ok := parse(text); ok {
		return value
	}
	a.problems = append(a.problems, model.Problem{
		Reason:  model.ReasonInvalidAnnotation,
		Message: fmt.Sprintf("metadata.annotations[%s]: %.64q is not %s, so the default applies", key, text, want),
	})
	return unset
}

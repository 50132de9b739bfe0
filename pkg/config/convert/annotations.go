package convert

import (
	"fmt"
	"strconv"
	"time"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

const (
	maxSlowStart = time.Hour
	maxWeight    = 100
)

func annotateService(s *model.Service, annotations map[string]string) {
	a := annotationReader{values: annotations}
	s.Balance = annotation(&a, model.BalanceAnnotation, "random or source-hash", parseBalance)
	s.Counted = annotation(&a, model.MetricsAnnotation, "true or false", parseBool)
	s.SlowStart = annotation(&a, model.SlowStartAnnotation, "a duration such as 30s, above 0 and at most 1h", parseSlowStart)
	s.Problems = append(s.Problems, a.problems...)
}

func annotateSlice(s *model.EndpointSlice, annotations map[string]string) {
	a := annotationReader{values: annotations}
	s.Weight = annotation(&a, model.WeightAnnotation, "a whole number from 1 to 100", parseWeight)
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
	return uint8(n), err == nil && 0 < n && n <= maxWeight
}

// annotationReader collects the problems with one object's annotations.
type annotationReader struct {
	values   map[string]string
	problems []model.Problem
}

// annotation returns the zero value for an annotation that is unset, or is not what want describes.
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

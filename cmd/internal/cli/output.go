package cli

import (
	"encoding/json"
	"fmt"
	"io"
	"strings"

	"github.com/spf13/cobra"

	"github.com/nftproxy/nftproxy/cmd/inspect/screen"
)

// Report is what a command has found. If it also has a method Facts, the plugin can group the nodes whose reports
// agree.
type Report interface {
	Print(out *screen.Screen, all bool)
}

// Output holds the flags that choose how a report is written.
type Output struct {
	format format
	All    bool
}

type format string

const textFormat, jsonFormat format = "text", "json"

func (f *format) String() string { return string(*f) }
func (f *format) Type() string   { return "format" }

func (f *format) Set(value string) error {
	*f = format(value)
	if *f != textFormat && *f != jsonFormat && *f != screen.EnvelopeFormat {
		return fmt.Errorf("use %s or %s", textFormat, jsonFormat)
	}
	return nil
}

// AddOutputFlags gives a command --output and --all.
func AddOutputFlags(cmd *cobra.Command) *Output {
	o := &Output{format: textFormat}
	cmd.Flags().VarP(&o.format, "output", "o", "text or json")
	cmd.Flags().BoolVar(&o.All, "all", false, "do not cut long lists short; JSON never does")
	formats := cobra.FixedCompletions([]string{string(textFormat), string(jsonFormat)}, cobra.ShellCompDirectiveNoFileComp)
	cobra.CheckErr(cmd.RegisterFlagCompletionFunc("output", formats))
	return o
}

// Write prints r, and then returns ErrBadNews unless good is set.
func (o *Output) Write(cmd *cobra.Command, r Report, good bool) (err error) {
	switch o.format {
	case jsonFormat:
		err = screen.JSON(cmd.OutOrStdout(), r)
	case screen.EnvelopeFormat:
		err = o.writeEnvelope(cmd.OutOrStdout(), r, good)
	default:
		err = o.writeText(cmd.OutOrStdout(), r)
	}
	if err == nil && !good {
		return ErrBadNews
	}
	return err
}

func (o *Output) writeText(w io.Writer, r Report) error {
	out := screen.New(w)
	r.Print(out, o.All)
	return out.Flush()
}

// Text returns a report as people read it, without colour.
func Text(r Report, all bool) string {
	var text strings.Builder
	_ = (&Output{All: all}).writeText(&text, r) // writing to memory does not fail
	return text.String()
}

func (o *Output) writeEnvelope(w io.Writer, r Report, good bool) error {
	encoded, err := json.Marshal(r)
	if err != nil {
		return err
	}
	e := screen.Envelope{Good: good, Report: encoded, Text: Text(r, o.All)}
	if compared, ok := r.(interface{ Facts() screen.Facts }); ok {
		e.Facts = new(compared.Facts())
	}
	return json.NewEncoder(w).Encode(e)
}

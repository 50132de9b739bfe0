package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/spf13/cobra"

	"github.com/nftproxy/nftproxy/cmd/inspect/screen"
)

// errBadNews ends a command that has printed an answer which scripts should
// take for a no. Other errors give exit status 1, and this one 2.
var errBadNews = errors.New("the answer is no")

// report is what a command has found.
type report interface {
	Print(out *screen.Screen, all bool)
}

// output holds the flags that choose how a report is written.
type output struct {
	format format
	all    bool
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

func addOutputFlags(cmd *cobra.Command) *output {
	o := &output{format: textFormat}
	cmd.Flags().VarP(&o.format, "output", "o", "text or json")
	cmd.Flags().BoolVar(&o.all, "all", false, "do not cut long lists short; JSON never does")
	formats := cobra.FixedCompletions([]string{string(textFormat), string(jsonFormat)}, cobra.ShellCompDirectiveNoFileComp)
	cobra.CheckErr(cmd.RegisterFlagCompletionFunc("output", formats))
	return o
}

// write prints r, and then returns errBadNews unless good is set.
func (o *output) write(cmd *cobra.Command, r report, good bool) (err error) {
	switch o.format {
	case jsonFormat:
		err = screen.JSON(cmd.OutOrStdout(), r)
	case screen.EnvelopeFormat:
		err = o.writeEnvelope(cmd.OutOrStdout(), r, good)
	default:
		err = o.writeText(cmd.OutOrStdout(), r)
	}
	if err == nil && !good {
		return errBadNews
	}
	return err
}

func (o *output) writeText(w io.Writer, r report) error {
	out := screen.New(w)
	r.Print(out, o.all)
	return out.Flush()
}

func (o *output) writeEnvelope(w io.Writer, r report, good bool) error {
	encoded, err := json.Marshal(r)
	if err != nil {
		return err
	}
	var text strings.Builder
	if err := o.writeText(&text, r); err != nil {
		return err
	}
	return json.NewEncoder(w).Encode(screen.Envelope{Good: good, Report: encoded, Text: text.String()})
}

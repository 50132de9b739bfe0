// Package logging directs klog's output.
//
// It stands in for k8s.io/component-base/logs, which can be applied only once in
// a process, has no log file, and links zap for JSON.
package logging

import (
	"cmp"
	"context"
	"flag"
	"fmt"
	"io"
	"log/slog"
	"os"
	"path"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/go-logr/logr"
	"k8s.io/klog/v2"
	"k8s.io/klog/v2/textlogger"

	"github.com/nftproxy/nftproxy/pkg/config/options"
)

var inJSON atomic.Bool

// Start directs klog's output as o says. Call it before other goroutines log. The output has no buffer, so a crash
// loses nothing.
func Start(o options.Logging) error {
	var out io.Writer = os.Stderr
	if o.File != "" {
		file, err := os.OpenFile(o.File, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o640)
		if err != nil {
			return fmt.Errorf("--log-file: %w", err)
		}
		out = logFile{file, o.FileOnly}
	}
	// klog's logger cannot be replaced safely while in use, so one handler has both formats, and a reload switches
	// it.
	h := handler{
		out:  out,
		text: logr.ToSlogHandler(textlogger.NewLogger(textlogger.NewConfig(textlogger.Output(out)))),
		json: slog.NewJSONHandler(out, &slog.HandlerOptions{AddSource: true, ReplaceAttr: kubernetesAttr}),
	}
	klog.SetLoggerWithOptions(logr.FromSlogHandler(h), klog.WriteKlogBuffer(h.writeLine))
	return Update(o)
}

// Update changes the format and the verbosity. It is safe at any time.
func Update(o options.Logging) error {
	inJSON.Store(o.JSON)
	var flags flag.FlagSet
	klog.InitFlags(&flags)
	return cmp.Or(flags.Set("v", strconv.Itoa(o.Verbosity)), flags.Set("vmodule", o.VModule))
}

// logFile writes each line to a file and to standard error. With only, a line goes to standard error only if the
// write to the file fails.
type logFile struct {
	file *os.File
	only bool
}

func (f logFile) Write(line []byte) (int, error) {
	if n, err := f.file.Write(line); err == nil && f.only {
		return n, nil
	}
	return os.Stderr.Write(line)
}

// handler formats a record in whichever format is in force.
type handler struct {
	out        io.Writer
	text, json slog.Handler
}

// Enabled is always true: klog has already applied the verbosity.
func (handler) Enabled(context.Context, slog.Level) bool { return true }

func (h handler) Handle(ctx context.Context, record slog.Record) error {
	if inJSON.Load() {
		return h.json.Handle(ctx, record)
	}
	// slog would print a klog.KObj as a group of two fields. Print it as namespace/name, as klog does.
	plain := slog.NewRecord(record.Time, record.Level, record.Message, record.PC)
	for a := range record.Attrs {
		if name, ok := a.Value.Any().(fmt.Stringer); ok && a.Value.Kind() == slog.KindLogValuer {
			a = slog.String(a.Key, fmt.Sprint(name))
		}
		plain.AddAttrs(a)
	}
	return h.text.Handle(ctx, plain)
}

// writeLine takes the lines of klog's printf-style calls, such as Warningf, already formatted. If klog passed them to
// the logger instead, a warning would come out as information, because logr has no level for warnings.
func (h handler) writeLine(line []byte) {
	if !inJSON.Load() {
		_, _ = h.out.Write(line) // there is nowhere else to report it
		return
	}
	// Lmmdd hh:mm:ss.uuuuuu thread file:line] message
	header, message, _ := strings.Cut(string(line), "] ")
	level := slog.LevelInfo
	if strings.HasPrefix(header, "E") || strings.HasPrefix(header, "F") {
		level = slog.LevelError
	}
	record := slog.NewRecord(time.Now(), level, strings.TrimSuffix(message, "\n"), 0)
	record.AddAttrs(slog.String("caller", header[strings.LastIndexByte(header, ' ')+1:]))
	_ = h.json.Handle(context.Background(), record)
}

func (h handler) WithAttrs(attrs []slog.Attr) slog.Handler {
	return handler{h.out, h.text.WithAttrs(attrs), h.json.WithAttrs(attrs)}
}

func (h handler) WithGroup(name string) slog.Handler {
	return handler{h.out, h.text.WithGroup(name), h.json.WithGroup(name)}
}

// kubernetesAttr gives JSON records the keys of other Kubernetes components:
// ts in milliseconds, caller, and v on everything but errors.
func kubernetesAttr(_ []string, a slog.Attr) slog.Attr {
	if a.Key == slog.TimeKey && a.Value.Kind() == slog.KindTime {
		return slog.Float64("ts", float64(a.Value.Time().UnixMicro())/1000)
	}
	switch value := a.Value.Any().(type) {
	case *slog.Source:
		if value.File == "" {
			return slog.Attr{}
		}
		return slog.String("caller",
			fmt.Sprintf("%s/%s:%d", path.Base(path.Dir(value.File)), path.Base(value.File), value.Line))
	case slog.Level:
		if value >= slog.LevelError {
			return slog.Attr{}
		}
		return slog.Int("v", max(0, -int(value)))
	case fmt.Stringer:
		return slog.String(a.Key, fmt.Sprint(value))
	}
	return a
}

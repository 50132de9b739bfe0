package options

import (
	"context"
	"flag"
	"fmt"
	"log/slog"
	"math"
	"os"
	"path"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/go-logr/logr"
	logsapi "k8s.io/component-base/logs/api/v1"
	"k8s.io/klog/v2"
	"k8s.io/klog/v2/textlogger"
)

// Logging says what is logged, in which format, and where.
type Logging struct {
	JSON      bool
	Verbosity int
	VModule   string // pattern=N,...
	File      string // appended to, if not empty
	FileOnly  bool   // nothing goes to standard error while there is a File
}

func (f *Flags) logging(c logsapi.LoggingConfiguration, r *report) Logging {
	if c.Verbosity > math.MaxInt32 {
		r.invalid("logging.verbosity", "%d is too large", c.Verbosity)
	}
	for _, item := range c.VModule {
		if item.FilePattern == "" || strings.ContainsAny(item.FilePattern, "=,") || item.Verbosity > math.MaxInt32 {
			r.invalid("logging.vmodule", "%q at level %d is not a file pattern with a verbosity", item.FilePattern, item.Verbosity)
		}
	}
	return Logging{
		JSON:      oneOf("logging.format", c.Format, r, logsapi.DefaultLogFormat, logsapi.JSONLogFormat) == logsapi.JSONLogFormat,
		Verbosity: int(c.Verbosity),
		VModule:   logsapi.VModuleConfigurationPflag(&c.VModule).String(),
		File:      f.logFile,
		FileOnly:  !f.logToStderr && !f.alsoLogToStderr,
	}
}

// Apply makes klog follow l. The first call must come before other goroutines
// log; later ones are safe at any time.
func (l Logging) Apply() error {
	if err := output.redirect(l.File, l.FileOnly); err != nil {
		return fmt.Errorf("--log-file: %w", err)
	}
	output.json.Store(l.JSON)
	// klog's logger cannot be replaced while in use, so it is set once, to a
	// handler that can change its format.
	installLogger.Do(func() {
		h := newLogHandler()
		klog.SetLoggerWithOptions(logr.FromSlogHandler(h), klog.WriteKlogBuffer(h.writeLine))
	})

	var flags flag.FlagSet
	klog.InitFlags(&flags)
	if err := flags.Set("v", strconv.Itoa(l.Verbosity)); err != nil {
		return fmt.Errorf("logging.verbosity: %w", err)
	}
	if err := flags.Set("vmodule", l.VModule); err != nil {
		return fmt.Errorf("logging.vmodule: %w", err)
	}
	return nil
}

var (
	installLogger sync.Once
	output        logOutput
)

// logOutput is the destination of every log line. It has no buffer, so a crash
// loses nothing.
type logOutput struct {
	json atomic.Bool

	mu       sync.Mutex
	file     *os.File
	fileOnly bool
}

func (o *logOutput) redirect(name string, fileOnly bool) (err error) {
	var file *os.File
	if name != "" {
		if file, err = os.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o640); err != nil {
			return err
		}
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.file != nil {
		o.file.Close()
	}
	o.file, o.fileOnly = file, fileOnly
	return nil
}

func (o *logOutput) Write(line []byte) (int, error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.file != nil {
		if n, err := o.file.Write(line); err == nil && o.fileOnly {
			return n, nil
		}
	}
	return os.Stderr.Write(line)
}

// logHandler formats a record in whichever format is in force.
type logHandler struct{ text, json slog.Handler }

func newLogHandler() logHandler {
	return logHandler{
		text: logr.ToSlogHandler(textlogger.NewLogger(textlogger.NewConfig(textlogger.Output(&output)))),
		json: slog.NewJSONHandler(&output, &slog.HandlerOptions{AddSource: true, ReplaceAttr: kubernetesAttr}),
	}
}

// Enabled is always true: klog has already applied the verbosity.
func (logHandler) Enabled(context.Context, slog.Level) bool { return true }

func (h logHandler) Handle(ctx context.Context, record slog.Record) error {
	if output.json.Load() {
		return h.json.Handle(ctx, record)
	}
	// Left to slog, an object's name would come out as a group, not as namespace/name.
	plain := slog.NewRecord(record.Time, record.Level, record.Message, record.PC)
	for a := range record.Attrs {
		if name, ok := a.Value.Any().(fmt.Stringer); ok && a.Value.Kind() == slog.KindLogValuer {
			a = slog.String(a.Key, fmt.Sprint(name))
		}
		plain.AddAttrs(a)
	}
	return h.text.Handle(ctx, plain)
}

// writeLine takes what klog's printf-style calls have formatted. Passed on as
// records they would lose the difference between a warning and information.
func (h logHandler) writeLine(line []byte) {
	if !output.json.Load() {
		_, _ = output.Write(line) // there is nowhere else to report it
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

func (h logHandler) WithAttrs(attrs []slog.Attr) slog.Handler {
	return logHandler{h.text.WithAttrs(attrs), h.json.WithAttrs(attrs)}
}

func (h logHandler) WithGroup(name string) slog.Handler {
	return logHandler{h.text.WithGroup(name), h.json.WithGroup(name)}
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
		return slog.String("caller", fmt.Sprintf("%s/%s:%d", path.Base(path.Dir(value.File)), path.Base(value.File), value.Line))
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

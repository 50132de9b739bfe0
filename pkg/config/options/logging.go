package options

import (
	"math"
	"strings"

	logsapi "k8s.io/component-base/logs/api/v1"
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
			r.invalid("logging.vmodule", "%q at level %d is not a file pattern with a verbosity",
				item.FilePattern, item.Verbosity)
		}
	}
	format := oneOf("logging.format", c.Format, r, logsapi.DefaultLogFormat, logsapi.JSONLogFormat)
	return Logging{
		JSON:      format == logsapi.JSONLogFormat,
		Verbosity: int(c.Verbosity),
		VModule:   logsapi.VModuleConfigurationPflag(&c.VModule).String(),
		File:      f.logFile,
		FileOnly:  !f.logToStderr && !f.alsoLogToStderr,
	}
}

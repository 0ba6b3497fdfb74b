package main

// SIGHUP reads the log level and the keys again. A fault in one file does not hold back the other.

import (
	"log/slog"

	"github.com/spf13/pflag"
)

func (s *serveSettings) reload(keys *keyFollower, log *slog.Logger) {
	if s.file != "" && s.private == "" {
		s.reloadLevel(log)
	}
	keys.reload()
}

func (s *serveSettings) reloadLevel(log *slog.Logger) {
	var fresh serveSettings
	flags := pflag.NewFlagSet("serve", pflag.ContinueOnError)
	fresh.declareAll(flags)
	flags.VisitAll(func(flag *pflag.Flag) { flag.Changed = s.beatsFile[flag.Name] })
	if err := applyFile(flags, s.file); err != nil {
		log.Error("kept the old log level", "cause", err)
		return
	}
	if !s.beatsFile["log-level"] {
		s.liveLevel.Set(fresh.level)
	}
	log.Info("read the log level again; other settings need a restart", "log_level", s.liveLevel.Level())
}

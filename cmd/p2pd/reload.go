package main

// SIGHUP reads the log level and the keys again. A fault in one file does not hold back the other.

import (
	"log/slog"

	"github.com/spf13/pflag"

	"p2pd/internal/daemon"
	"p2pd/internal/keyfile"
)

func (s *serveSettings) reload(d *daemon.Daemon, log *slog.Logger) {
	if s.file != "" && s.private == "" {
		s.reloadLevel(log)
	}
	s.reloadKeys(d, log)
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

func (s *serveSettings) reloadKeys(d *daemon.Daemon, log *slog.Logger) {
	keys, err := keyfile.Load(s.keyFile)
	if err == nil {
		err = d.SetKeys(keys)
	}
	switch {
	case err != nil:
		log.Error("kept the old keys", "cause", err)
	case isCredential(s.keyFile):
		log.Warn("the keys are a credential, which systemd copies at the start: restart the service to change them", "keys", len(keys))
	default:
		log.Info("read the keys again", "keys", len(keys))
	}
}

package main

// What the daemon says to systemd and takes from it. Without systemd's variables, none of it does anything.

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"time"

	"github.com/coreos/go-systemd/v22/activation"
	systemd "github.com/coreos/go-systemd/v22/daemon"
)

// checksPerWatchdog lets two checks be late before systemd ends the daemon.
const checksPerWatchdog = 4

// inheritedSocket returns the listener that a socket unit has passed, or nil.
func inheritedSocket() (*net.UnixListener, error) {
	listeners, err := activation.Listeners()
	if err != nil || len(listeners) == 0 {
		return nil, err
	}
	listener, ok := listeners[0].(*net.UnixListener)
	if !ok || len(listeners) > 1 || listener.Addr().Network() != "unix" {
		return nil, errors.New("the socket unit must have exactly one ListenStream=, with a path, and no other Listen line")
	}
	return listener, nil
}

// isCredential tells whether a file is the copy that systemd made when it started the service.
func isCredential(path string) bool {
	return filepath.Dir(path) == os.Getenv("CREDENTIALS_DIRECTORY")
}

// serviceManager is told of the daemon's state.
type serviceManager struct {
	log *slog.Logger
	// silent is for a job's own daemon, whose variables are those of the job's service.
	silent bool
}

func (m serviceManager) ready()    { m.notify(systemd.SdNotifyReady) }
func (m serviceManager) stopping() { m.notify(systemd.SdNotifyStopping) }
func (m serviceManager) reloading() {
	m.notify(fmt.Sprint(systemd.SdNotifyReloading, "\n", systemd.SdNotifyMonotonicUsec()))
}

func (m serviceManager) notify(state string) {
	if m.silent {
		return
	}
	if _, err := systemd.SdNotify(false, state); err != nil {
		m.log.Warn("cannot notify systemd", "cause", err)
	}
}

// feedWatchdog runs until ctx ends. A check that hangs starves the watchdog as one that fails does.
func (m serviceManager) feedWatchdog(ctx context.Context, check func() error) {
	limit, err := systemd.SdWatchdogEnabled(false)
	if err != nil {
		m.log.Warn("cannot feed systemd's watchdog", "cause", err)
	}
	for ticks := time.Tick(limit / checksPerWatchdog); ticks != nil; {
		if check() == nil {
			m.notify(systemd.SdNotifyWatchdog)
		}
		select {
		case <-ctx.Done():
			return
		case <-ticks:
		}
	}
}

package main

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"strings"
	"testing"

	. "p2pd/internal/testbed"
)

func TestTheWatchdogIsFedOnlyWhileTheCheckPasses(t *testing.T) {
	path := SocketPath(t)
	heard, err := net.ListenPacket("unixgram", path)
	Must(t, err)
	defer heard.Close()
	t.Setenv("NOTIFY_SOCKET", path)
	t.Setenv("WATCHDOG_USEC", "1000")
	manager := serviceManager{log: slog.New(slog.DiscardHandler)}
	ctx, stop := context.WithCancel(Context(t))
	defer stop()
	verdicts := []string{"well", "ill", "ill", "well"}
	manager.feedWatchdog(ctx, func() error {
		if len(verdicts) == 0 {
			stop()
			return ctx.Err()
		}
		verdict := verdicts[0]
		verdicts = verdicts[1:]
		if manager.notify(verdict); verdict == "ill" {
			return errors.New(verdict)
		}
		return nil
	})
	serviceManager{silent: true}.ready()
	manager.stopping()

	var all []string
	for buffer, last := make([]byte, 100), ""; last != "STOPPING=1"; all = append(all, last) {
		n, _, err := heard.ReadFrom(buffer)
		Must(t, err)
		last = string(buffer[:n])
	}
	if got := strings.Join(all, " "); got != "well WATCHDOG=1 ill ill well WATCHDOG=1 STOPPING=1" {
		t.Fatal(got)
	}
}

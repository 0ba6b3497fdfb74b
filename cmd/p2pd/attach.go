package main

import (
	"context"
	"fmt"
	"os/signal"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"p2pd/client"
	"p2pd/internal/descriptors"
	"p2pd/internal/proto"
)

// attached makes cmd a client of the daemon.
func attached(cmd *cobra.Command, run func(cmd *cobra.Command, d *client.Daemon, args []string) error) *cobra.Command {
	var socket string
	declarePath(cmd.Flags(), &socket, "socket", "`path` of the daemon's socket (default: your own daemon's, then the system's)")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		defer endWithTerminal(cmd)()
		d, err := client.Connect(cmd.Context(), client.WithSocket(socket))
		if err != nil {
			return err
		}
		defer d.Close()
		return run(cmd, d, args)
	}
	return cmd
}

// endWithTerminal lets a command clean up when its terminal goes. Under nohup it goes on.
func endWithTerminal(cmd *cobra.Command) (stop func()) {
	if signal.Ignored(syscall.SIGHUP) {
		return func() {}
	}
	ctx, stop := signal.NotifyContext(cmd.Context(), syscall.SIGHUP)
	cmd.SetContext(ctx)
	return stop
}

// found is a daemon that a command can look into.
type found struct {
	*client.Daemon
	private string // the socket, if it is a job's own
}

type daemons []found

const inspectedUsage = "`path` of the daemon's socket (default: your own daemon's or the system's, and those of your jobs)"

// inspecting makes cmd a client of every daemon that findDaemons finds.
func inspecting(cmd *cobra.Command, run func(cmd *cobra.Command, all daemons, args []string) error) *cobra.Command {
	var socket string
	declarePath(cmd.Flags(), &socket, "socket", inspectedUsage)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		defer endWithTerminal(cmd)()
		all, err := findDaemons(cmd.Context(), socket)
		if err != nil {
			return err
		}
		defer all.close()
		return run(cmd, all, args)
	}
	return cmd
}

// findDaemons attaches to the named daemon, or else to the usual one and to those that this user's jobs have started.
func findDaemons(ctx context.Context, socket string) (all daemons, err error) {
	usual, err := client.Connect(ctx, client.WithSocket(socket), client.AsObserver())
	if err == nil {
		all = append(all, found{Daemon: usual})
	}
	if socket != "" {
		return all, err
	}
	for _, private := range proto.PrivateSockets() {
		d, refusal := client.Connect(ctx, client.WithSocket(private), client.AsObserver())
		switch {
		case refusal == nil:
			all = append(all, found{d, private})
		case isShortage(refusal): // any other means that it is another user's, or has just ended
			err = refusal
		}
	}
	if len(all) == 0 || isShortage(err) {
		all.close()
		return nil, err
	}
	return all, nil
}

func isShortage(err error) bool { return err != nil && descriptors.Reported(err.Error()) }

// one returns the usual daemon, or else the only one.
func (all daemons) one() (found, error) {
	if all[0].private == "" || len(all) == 1 {
		return all[0], nil
	}
	var choices []string
	for _, d := range all {
		choices = append(choices, "--socket "+d.private)
	}
	return found{}, fmt.Errorf("%d of your jobs have daemons here: choose with %s", len(all), strings.Join(choices, " or "))
}

func (all daemons) close() {
	for _, d := range all {
		d.Close()
	}
}

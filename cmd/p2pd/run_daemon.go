package main

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"time"

	"p2pd/client"
	"p2pd/internal/proto"
)

const (
	// The socket and the ports may be taken for a moment: by a daemon that another `p2pd run` is starting, or by one that is ending.
	takenAttempts = 50
	takenPause    = 100 * time.Millisecond

	// A daemon that keeps dying soon after its start is given up.
	maxShortLives = 10
	shortLife     = 30 * time.Second
)

// joinedDaemon is the daemon of `p2pd run --join`. It has the settings of `p2pd serve`, but like any daemon that is a
// job's own, it ends with its last client. The keeper is one of those for as long as the command runs.
type joinedDaemon struct {
	seeds   []string
	job     string
	log     io.Writer
	client  *client.Daemon
	process *exec.Cmd // nil if another `p2pd run` has started it
}

// newJoinedDaemon gives one name to the runs that have the same settings, so that a launcher may start one for each rank.
func newJoinedDaemon(seeds []string, log io.Writer) *joinedDaemon {
	settings := sha256.New()
	fmt.Fprintf(settings, "%d %q", os.Getuid(), seeds)
	for _, flag := range []string{"config", "key-file", "cluster", "name", "bind", "link-port", "gossip-port"} {
		fmt.Fprintf(settings, " %q", os.Getenv(variableFor(flag)))
	}
	return &joinedDaemon{seeds: seeds, job: fmt.Sprintf("run-%.8x", settings.Sum(nil)), log: log}
}

func (d *joinedDaemon) socket() string { return proto.PrivatePrefix + d.job }

// attach connects to the daemon, and first starts it if no other run has.
func (d *joinedDaemon) attach(ctx context.Context) error {
	var failure error
	for range takenAttempts {
		var err error
		d.client, err = client.Connect(ctx, client.WithSocket(d.socket()))
		if err == nil {
			return nil
		}

		failure = d.start()
		if failure == nil {
			d.client, err = client.Connect(ctx, client.WithSocket(d.socket()))
			return err
		}
		if !strings.Contains(failure.Error(), "address already in use") {
			break
		}
		time.Sleep(takenPause)
	}
	return failure
}

// start returns once the daemon is ready. That closes its standard error, and from then on it logs to its standard output.
func (d *joinedDaemon) start(flags ...string) error {
	args := []string{"serve", "--private=" + d.job, "--for-run", "--join=" + strings.Join(d.seeds, ",")}
	process, err := selfCommand(append(args, flags...)...)
	if err != nil {
		return err
	}
	process.Stdout = d.log
	stderr, err := process.StderrPipe()
	if err != nil {
		return err
	}
	err = process.Start()
	if err != nil {
		return err
	}

	complaint, _ := io.ReadAll(stderr) // If the pipe fails, connecting shows whether the daemon runs.
	if len(complaint) > 0 {
		_ = process.Wait() // The complaint says more than the exit status.
		return errors.New(strings.TrimPrefix(strings.TrimSpace(string(complaint)), "p2pd: "))
	}
	d.process = process
	return nil
}

// restartUntil does for the daemon what a service manager does for a deployed one.
func (d *joinedDaemon) restartUntil(ended <-chan struct{}) {
	if d.process == nil {
		return
	}
	for shortLives := 0; shortLives < maxShortLives; shortLives++ {
		started := time.Now()
		_ = d.process.Wait() // However it ended, the job still needs it.
		if time.Since(started) > shortLife {
			shortLives = 0
		}

		select {
		case <-ended:
			return
		default:
		}
		err := d.start("--name=" + d.client.Node())
		if err != nil {
			fmt.Fprintln(d.log, "p2pd: the job's own daemon has ended, and cannot be started again:", printable(err.Error()))
			return
		}
		fmt.Fprintln(d.log, "p2pd: the job's own daemon had ended, and has been started again")
	}
}

// release lets the daemon end, once no other client needs it.
func (d *joinedDaemon) release() { d.client.Close() }

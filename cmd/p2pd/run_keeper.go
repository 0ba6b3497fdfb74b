package main

// The keeper is the process that stays behind when `p2pd run` becomes the command. It holds the daemon for --join until
// the command has ended in whatever way, and then warns if the job has passed p2pd by.
//
// It is in a session of its own, so no signal for the job reaches it. It is no child of the command either, since a
// program that waits for all its children would wait for ever.

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"os/exec"
	"os/signal"
	"strconv"
	"syscall"
	"time"

	"github.com/prometheus/procfs"
	"github.com/spf13/cobra"
	"golang.org/x/sys/unix"
)

const (
	// watchInterval is how soon the keeper sees that the command has ended.
	watchInterval = 50 * time.Millisecond

	unusedWarning = "p2pd: the command made no PyTorch process group through p2pd on this host, so if it used Gloo, that was Gloo itself. " +
		"Where ssh, sudo, srun or a container starts the ranks, put `p2pd run` inside it."
)

// keeperReport is the keeper's one answer to `p2pd run`.
type keeperReport struct {
	Usage  string // the name of the usageSocket
	Socket string // of the daemon for --join
	Error  string
}

// startKeeper returns once the keeper listens, and with seeds, once it has a daemon that joins them.
func startKeeper(seeds []string) (keeperReport, error) {
	// A container's first process adopts every orphan, so the keeper would be the command's child. It would also be
	// killed before it could warn, so only a daemon is worth that.
	if os.Getpid() == 1 && len(seeds) == 0 {
		return keeperReport{Usage: "none"}, nil
	}

	var report keeperReport
	starter, err := selfCommand(append([]string{"job", "keep", "--detach", "--", strconv.Itoa(os.Getpid())}, seeds...)...)
	if err != nil {
		return report, err
	}
	starter.Stderr = os.Stderr

	answer, err := starter.Output()
	if err == nil {
		err = json.Unmarshal(answer, &report)
	}
	if err != nil {
		return report, fmt.Errorf("cannot start the process that stays beside the job: %w", err)
	}
	if report.Error != "" {
		return report, errors.New(report.Error)
	}
	return report, nil
}

// selfCommand runs this program again, in a session of its own.
func selfCommand(args ...string) (*exec.Cmd, error) {
	self, err := os.Executable()
	if err != nil {
		return nil, fmt.Errorf("cannot find this program's own file: %w", err)
	}
	cmd := exec.Command(self, args...) //nolint:gosec // It is this very program.
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	return cmd, nil
}

func keepCommand() *cobra.Command {
	var detaches bool
	cmd := &cobra.Command{
		Use: "keep PID [SEED]...", Short: "Hold what `p2pd run` has prepared, until a process has ended", Args: takes(1, math.MaxInt),
		RunE: func(cmd *cobra.Command, args []string) error {
			if detaches {
				return detachKeeper(args)
			}
			pid, err := strconv.Atoi(args[0])
			if err != nil {
				return err
			}
			return keep(context.WithoutCancel(cmd.Context()), pid, args[1:], cmd.ErrOrStderr())
		},
	}
	cmd.Flags().BoolVar(&detaches, "detach", false, "start the keeper, and leave it an orphan")
	_ = cmd.Flags().MarkHidden("detach") // so that no variable sets it
	return cmd
}

func detachKeeper(args []string) error {
	// Whoever waits for the command to close a descriptor must not wait for the keeper. Linux before 5.11 leaves them open.
	_ = unix.CloseRange(uint(unix.Stderr)+1, math.MaxUint32, unix.CLOSE_RANGE_CLOEXEC)

	keeper, err := selfCommand(append([]string{"job", "keep", "--"}, args...)...)
	if err != nil {
		return err
	}
	keeper.Stdout, keeper.Stderr = os.Stdout, os.Stderr
	return keeper.Start()
}

func keep(ctx context.Context, pid int, seeds []string, stderr io.Writer) error {
	// A scheduler signals every process of a job. The command may take a while to end, and needs its daemon until then.
	signal.Notify(make(chan os.Signal, 1), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP, syscall.SIGPIPE)

	ended, err := watchProcess(pid)
	if err != nil {
		return answerRun(keeperReport{Error: fmt.Sprintf("cannot watch the job, for which /proc must be mounted: %v", err)})
	}

	usage, err := listenForUsage()
	if err != nil {
		return answerRun(keeperReport{Error: fmt.Sprintf("cannot make a socket for the job: %v", err)})
	}
	report := keeperReport{Usage: usage.name}

	if len(seeds) > 0 {
		daemon := newJoinedDaemon(seeds, stderr)
		err = daemon.attach(ctx)
		if err != nil {
			return answerRun(keeperReport{Error: fmt.Sprintf("cannot start the job's own daemon: %v", err)})
		}
		defer daemon.release()
		go daemon.restartUntil(ended)
		report.Socket = daemon.socket()
	}

	err = answerRun(report)
	if err != nil {
		return nil //nolint:nilerr // `p2pd run` was ended before it became the command, and nobody is left to tell.
	}

	<-ended
	if !usage.wasUsed() {
		fmt.Fprintln(stderr, unusedWarning)
	}
	return nil
}

// answerRun closes the standard output, for whose end `p2pd run` waits.
func answerRun(report keeperReport) error {
	err := json.NewEncoder(os.Stdout).Encode(report)
	return errors.Join(err, os.Stdout.Close())
}

// watchProcess returns a channel that is closed when the process has ended. It polls, since old kernels and sandboxes have no pidfd.
func watchProcess(pid int) (<-chan struct{}, error) {
	process, err := procfs.NewProc(pid)
	if err != nil {
		return nil, err
	}
	first, err := process.Stat()
	if err != nil {
		return nil, err
	}

	isRunning := func() bool {
		now, err := process.Stat()
		if err != nil {
			return !errors.Is(err, os.ErrNotExist) && !errors.Is(err, syscall.ESRCH)
		}
		// Its parent may reap it only once the keeper has closed the standard error. Later, another process may get its id.
		return now.State != "Z" && now.Starttime == first.Starttime
	}

	ended := make(chan struct{})
	go func() {
		for isRunning() {
			time.Sleep(watchInterval)
		}
		close(ended)
	}()
	return ended, nil
}

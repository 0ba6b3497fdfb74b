package main

// `p2pd run` prepares an environment, and then becomes the command with execve. So the command has the process id, the
// terminal and the signals that it would have had alone, and its exit status is its own.
//
//	run_environment.go    the variables that lead a job to the backend and to the NCCL plugin
//	run_sitecustomize.py  what each Python process of the job starts with
//	run_folder.go         where that file is put
//	run_keeper.go         the process that stays behind until the command has ended
//	run_usage.go          how it learns whether the job has used p2pd
//	run_daemon.go         the daemon that it keeps for --join

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"os/signal"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"p2pd/client"
)

// A shell exits with these when it cannot start a command.
const (
	statusCannotExecute = 126
	statusNotFound      = 127
)

// statusError is an error for which p2pd exits with another status than 1.
type statusError struct {
	error
	status int
}

func runCommand() *cobra.Command {
	var seeds []string
	cmd := &cobra.Command{
		Use:   "run [--join HOST]... -- COMMAND [ARGUMENT]...",
		Short: `Run an unchanged job on p2pd, whether it asks for "gloo" or "nccl"`,
		Long: `Run an unchanged job on p2pd. Its PyTorch groups that ask for "gloo" get p2pd's backend, and NCCL gets p2pd's plugin.

Start the job this way on every node. It uses the node's daemon if there is one, and otherwise daemons of its own.`,
		Example:               "  p2pd run -- torchrun --nproc-per-node 2 train.py",
		DisableFlagsInUseLine: true,
		Args:                  needsCommand,
		RunE: func(cmd *cobra.Command, args []string) error {
			return runJob(cmd.Context(), args, tidy(seeds), cmd.ErrOrStderr())
		},
	}
	cmd.Flags().SetInterspersed(false) // Flags after the command's name are the command's.
	declareList(cmd.Flags(), &seeds, "join", nil, checkSeed, "if this node has no daemon, start one that joins this `host[:port]`; may be repeated")
	return cmd
}

func needsCommand(cmd *cobra.Command, args []string) error {
	if len(args) == 0 {
		return fmt.Errorf("name the command to run, as in: %s", strings.TrimSpace(cmd.Example))
	}
	return nil
}

// runJob returns only if the command could not be started.
func runJob(ctx context.Context, command, seeds []string, stderr io.Writer) error {
	// From here on a signal does what it would do to the command. One that was being ignored is ignored again.
	signal.Reset(os.Interrupt, syscall.SIGTERM)

	program, err := exec.LookPath(command[0])
	if err != nil && !errors.Is(err, exec.ErrDot) { // A shell too runs what a relative entry of PATH finds.
		return cannotStart(command[0], err)
	}

	daemon, err := chooseDaemon(ctx, seeds)
	if err != nil {
		return err
	}
	folder, err := installSitecustomize()
	if err != nil {
		return err
	}
	kept, err := startKeeper(daemon.seeds)
	if err != nil {
		return err
	}

	self, _ := os.Executable() // Without it, only the plugins beside it are missed.
	plugin := findPlugin(self)
	env := jobEnvironment(folder, kept, plugin)
	fmt.Fprintln(stderr, "p2pd:", printable(describeBackends(plugin)+" "+daemon.description))

	err = syscall.Exec(program, command, env.list()) //nolint:gosec // Running the command is what the user asked for.
	if errors.Is(err, syscall.ENOEXEC) {             // A script with no #! line is the shell's, as it is for `env`.
		err = syscall.Exec("/bin/sh", append([]string{"sh", program}, command[1:]...), env.list()) //nolint:gosec // It is the same command.
	}
	markUsed(kept.Usage) // The error below says all, so the keeper need not add that nothing ran on p2pd.
	return cannotStart(command[0], err)
}

func cannotStart(name string, cause error) error {
	if errors.Is(cause, exec.ErrNotFound) || errors.Is(cause, fs.ErrNotExist) {
		return statusError{fmt.Errorf("cannot run %s: there is no such command, or its #! line names none", name), statusNotFound}
	}
	if errno, ok := errors.AsType[syscall.Errno](cause); ok {
		cause = errno
	}
	return statusError{fmt.Errorf("cannot run %s: %w", name, cause), statusCannotExecute}
}

// daemonChoice is where the job's daemon on this node comes from.
type daemonChoice struct {
	seeds       []string // if there are any, the keeper starts a daemon that joins them
	description string
}

func chooseDaemon(ctx context.Context, seeds []string) (daemonChoice, error) {
	deployed, err := client.Connect(ctx, client.AsObserver())
	if err == nil {
		defer deployed.Close()
		description := fmt.Sprintf("The job uses the daemon of node %q", deployed.Node())
		if len(seeds) > 0 {
			description += ", which was running already, so --join has no effect"
		}
		return daemonChoice{description: description + "."}, nil
	}

	if os.Getenv(socketVariable) != "" {
		return daemonChoice{}, fmt.Errorf("%s is set, but %w", socketVariable, err)
	}
	if len(seeds) > 0 {
		return daemonChoice{seeds, "The job has its own daemon here, which joins " + strings.Join(seeds, ", ") + "."}, nil
	}

	trust := "They get their key through torch's store, so set P2PD_KEY_FILE if strangers can reach that."
	if strings.TrimSpace(os.Getenv("P2PD_KEY_FILE")) != "" {
		trust = "They use the key in P2PD_KEY_FILE."
	}
	return daemonChoice{description: "PyTorch's ranks will start their own daemons. " + trust}, nil
}

func describeBackends(plugin pluginLocation) string {
	text := `"gloo" runs on p2pd's backend, and "nccl" through its plugin`
	switch {
	case !plugin.isFound:
		text += ", but only in a Python that has the package p2pd-tensor, since this p2pd came without them"
	case plugin.folder == "":
		text += `, but "gloo" only in a Python that has the package p2pd-tensor`
	}

	for _, name := range []string{"NCCL_NET_PLUGIN", "NCCL_NET"} {
		value := cmp.Or(os.Getenv(name), "p2pd")
		if !selectsPlugin(value) {
			text += fmt.Sprintf(" (%s=%s is overridden)", name, value)
		}
	}
	return text + "."
}

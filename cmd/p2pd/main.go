// Command p2pd is the daemon, and the commands that talk to it.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"slices"
	"syscall"

	"github.com/spf13/cobra"

	"p2pd/internal/keyfile"
	"p2pd/internal/version"
)

// errTerminated is the cause of the context after SIGTERM, which unlike SIGINT tells a daemon that it will be started again.
var errTerminated = fmt.Errorf("%w by SIGTERM", context.Canceled)

func main() {
	cobra.EnableCommandSorting = false
	ctx, cancel := context.WithCancelCause(context.Background())
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, os.Interrupt, syscall.SIGTERM)
	go func() {
		cause := map[os.Signal]error{syscall.SIGTERM: errTerminated}[<-signals]
		signal.Stop(signals) // a second signal ends the process at once
		cancel(cause)
	}()
	os.Exit(run(ctx, os.Args[1:], os.Stdout, os.Stderr))
}

func run(ctx context.Context, args []string, stdout, stderr io.Writer) int {
	root := &cobra.Command{
		Use:               "p2pd",
		Short:             "p2pd moves tensors between machines over striped TCP and QUIC links",
		Long:              "p2pd moves tensors between machines over striped TCP and QUIC links.\n\nEvery flag but --version and --delete has a variable: --key-file is P2PD_KEY_FILE.",
		Version:           version.String(),
		SilenceUsage:      true,
		Args:              noCommand,
		RunE:              showHelp,
		SilenceErrors:     true,
		PersistentPreRunE: func(cmd *cobra.Command, _ []string) error { return applyEnvironment(cmd.Flags()) },
	}
	root.AddCommand(demoCommand(), runCommand(), keygenCommand(), serveCommand(), sendCommand(), recvCommand(), publishCommand(), fetchCommand(), storeCommand(),
		statusCommand(), topCommand(), doctorCommand(), profileCommand(), benchCommand(), versionCommand(), jobCommand(), installCommand(), copyKeyCommand())
	root.SetFlagErrorFunc(explainFlag)
	root.SetArgs(args)
	root.SetOut(stdout)
	root.SetErr(stderr)
	if err := root.ExecuteContext(ctx); err != nil {
		fmt.Fprintln(stderr, "p2pd:", printable(err.Error()))
		if failure, ok := errors.AsType[statusError](err); ok {
			return failure.status
		}
		return 1
	}
	return 0
}

// takes is cobra.ExactArgs with an error that shows what is expected.
func takes(least, most int) cobra.PositionalArgs {
	return func(cmd *cobra.Command, args []string) error {
		if len(args) > most && slices.Contains(args, "false") {
			return errors.New("write a switch with an equals sign, as in --encrypt=false")
		}
		if len(args) < least || len(args) > most {
			return fmt.Errorf("usage: %s", cmd.UseLine())
		}
		return nil
	}
}

func keygenCommand() *cobra.Command {
	return &cobra.Command{
		Use: "keygen FILE", Short: "Write a new cluster key", Args: takes(1, 1),
		RunE: func(cmd *cobra.Command, args []string) error {
			if err := keyfile.Create(args[0]); err != nil {
				return err
			}
			fmt.Fprintf(cmd.OutOrStdout(), "wrote a new key to %s: copy it to every node, and keep it secret\n", printable(args[0]))
			return nil
		},
	}
}

func versionCommand() *cobra.Command {
	return &cobra.Command{
		Use: "version", Short: "Print the version", Args: takes(0, 0),
		Run: func(cmd *cobra.Command, _ []string) { fmt.Fprintln(cmd.OutOrStdout(), "p2pd", version.String()) },
	}
}

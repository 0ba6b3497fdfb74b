package main

import (
	"context"
	"fmt"
	"io"
	"os"
	"time"

	"github.com/schollz/progressbar/v3"
	"github.com/spf13/cobra"
	"golang.org/x/term"

	"p2pd/client"
)

const (
	// A transfer that ends within barDelay shows no bar.
	barDelay    = 300 * time.Millisecond
	barInterval = 100 * time.Millisecond
)

func sendCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "send PATH --to NODE", Short: "Send a file or a checkpoint folder"}
	return fileCommand(cmd, "to", "sent", new(client.FileOptions), (*client.Daemon).SendPath)
}

func recvCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "recv PATH --from NODE", Short: "Receive a file or a checkpoint folder"}
	options := new(client.FileOptions)
	declareDelete(cmd, &options.Delete)
	return fileCommand(cmd, "from", "received", options, (*client.Daemon).RecvPath)
}

func declareDelete(cmd *cobra.Command, value *bool) {
	cmd.Flags().BoolVar(value, "delete", false, "remove whatever the folder holds and the source does not; it has no variable")
}

type moveFiles func(d *client.Daemon, ctx context.Context, path, node string, options client.FileOptions) (client.FileSummary, error)

func fileCommand(cmd *cobra.Command, direction, verb string, options *client.FileOptions, move moveFiles) *cobra.Command {
	cmd.Args = takes(1, 1)
	node := cmd.Flags().String(direction, "", "the other `node`")
	cobra.CheckErr(cmd.MarkFlagRequired(direction))
	cmd.Flags().StringVar(&options.Label, "label", "", "`text` that keeps transfers between two nodes apart; both ends give the same")
	cmd.Flags().Var(parsed(&options.Timeout, parseDuration, "30m"), "timeout", "`time` to wait for the other end, or with no progress")
	return attached(cmd, func(cmd *cobra.Command, d *client.Daemon, args []string) error {
		bar := &progress{out: cmd.ErrOrStderr()}
		if file, ok := bar.out.(*os.File); ok && term.IsTerminal(int(file.Fd())) {
			options.Progress = bar.update
			fmt.Fprintf(file, "waiting for node %s\r", printable(*node))
			defer bar.clear()
		}
		summary, err := move(d, cmd.Context(), args[0], *node, *options)
		if err != nil {
			return err
		}
		if options.Progress != nil {
			bar.clear()
		}
		printNotes(cmd.ErrOrStderr(), summary)
		fmt.Fprintf(cmd.OutOrStdout(), "%s %s %s %s: %s\n", verb, printable(summary.Path), direction, printable(*node), describeFiles(summary))
		return nil
	})
}

func describeFiles(s client.FileSummary) string {
	text := count(s.Files, "file")
	if s.Tensors > 0 {
		text += ", " + count(s.Tensors, "tensor")
	}
	text = fmt.Sprintf("%s, %s in %.2f s (%s)", text, bytesText(s.Bytes), s.Elapsed.Seconds(), rateText(s.Bytes-s.Reused, s.Elapsed))
	if s.Reused > 0 {
		text += "; reused " + bytesText(s.Reused) + " that had arrived before"
	}
	if s.Deleted > 0 {
		text += "; deleted " + count(s.Deleted, "file")
	}
	return text
}

func printNotes(out io.Writer, s client.FileSummary) {
	for _, note := range s.Notes {
		fmt.Fprintln(out, "p2pd:", printable(note))
	}
}

type progress struct {
	out     io.Writer
	started time.Time
	bar     *progressbar.ProgressBar
}

func (p *progress) update(done, total int64) {
	if p.started.IsZero() {
		p.started = time.Now()
	}
	if p.bar == nil && total > 0 && time.Since(p.started) > barDelay {
		p.bar = progressbar.NewOptions64(total, progressbar.OptionSetWriter(p.out), progressbar.OptionShowBytes(true),
			progressbar.OptionUseIECUnits(true), progressbar.OptionShowCount(), progressbar.OptionThrottle(barInterval), progressbar.OptionFullWidth())
	}
	if p.bar != nil {
		_ = p.bar.Set64(done) // a terminal that has gone is no reason to stop
	}
}

func (p *progress) clear() { fmt.Fprint(p.out, "\r\x1b[K") }

package main

import (
	"fmt"
	"io"
	"strings"

	"p2pd/internal/proto"
	"p2pd/internal/version"
)

// reportWidth fits the narrowest usual terminal, and a ticket that the report is pasted into.
const reportWidth = 80

func printReports(out io.Writer, reports []report) {
	for _, r := range reports {
		switch {
		case r.Socket != "":
			fmt.Fprintf(out, "node %s, a job's own daemon at %s\n", printable(r.Node), printable(r.Socket))
		case r.Daemon:
			fmt.Fprintln(out, strings.TrimSuffix(fmt.Sprintf("node %s, p2pd %s", printable(r.Node), printable(r.Version)), ", p2pd "))
		default:
			fmt.Fprintf(out, "checked without a daemon, p2pd %s\n", version.String())
		}
		subject := ""
		for _, f := range r.Findings {
			if f.Subject != subject {
				subject = f.Subject
				fmt.Fprintf(out, "\n%s\n", printable(subject))
			}
			level := f.Level
			if level != proto.LevelOK {
				level = strings.ToUpper(level)
			}
			printWrapped(out, fmt.Sprintf("  %-4s  %-10s ", printable(level), printable(f.Check)), f.Text)
			if f.Remedy != "" && f.Level == proto.LevelOK {
				printWrapped(out, "        tip: ", f.Remedy)
			} else if f.Remedy != "" {
				printWrapped(out, "        fix: ", f.Remedy)
			}
		}
		fmt.Fprintln(out)
	}
	fmt.Fprintf(out, "%d passed, %s, %d failed\n",
		tally(reports, proto.LevelOK), count(tally(reports, proto.LevelWarn), "warning"), tally(reports, proto.LevelFail))
}

// printWrapped indents the later lines as far as the lead.
func printWrapped(out io.Writer, lead, text string) {
	fmt.Fprintln(out, lead+wrap(printable(text), reportWidth, strings.Repeat(" ", len(lead))))
}

package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"p2pd/client"
)

const (
	// statusTimeout keeps a frozen daemon from hanging the command that is meant to diagnose it.
	statusTimeout = 20 * time.Second
	// A few of the groups in which something has waited for stuckAfter are diagnosed without being asked for.
	stuckAfter, maxDiagnosed = time.Second, 3
)

func statusCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "status", Short: "Show members, elastic jobs, groups, connections and links, and what is waiting for what", Args: takes(0, 0)}
	group := cmd.Flags().String("group", "", "show every rank of the group with this `name`, on whatever nodes, and who holds it up")
	asJSON := cmd.Flags().Bool("json", false, "print JSON")
	return inspecting(cmd, func(cmd *cobra.Command, all daemons, _ []string) error {
		out := cmd.OutOrStdout()
		if *group != "" || *asJSON {
			_, status, err := all.choose(cmd.Context(), *group)
			switch {
			case *asJSON && (err == nil || errors.Is(err, errNoGroup)):
				return printJSON(out, status)
			case err == nil:
				printGroup(out, status)
			}
			return err
		}
		for i, d := range all {
			status, err := d.look(cmd.Context(), "")
			if err != nil {
				return err
			}
			if i > 0 {
				fmt.Fprintln(out)
			}
			printStatus(out, d, status)
		}
		return nil
	})
}

var errNoGroup = errors.New("no node that answers has a rank in group")

// choose returns the daemon that knows the group, or if none is named, the usual one.
func (all daemons) choose(ctx context.Context, group string) (d found, status client.Status, err error) {
	if group == "" {
		if d, err = all.one(); err == nil {
			status, err = d.look(ctx, "")
		}
		return d, status, err
	}
	var hints []string
	for _, d = range all {
		if status, err = d.look(ctx, group); err != nil || len(status.Diagnoses) > 0 {
			return d, status, err
		}
		hints = append(hints, status.Problems...)
	}
	hints = append(hints, "`p2pd status` lists the groups of this node")
	return d, status, fmt.Errorf("%w %q; %s", errNoGroup, group, strings.Join(hints, "; "))
}

// look is Status, with a diagnosis of the groups that seem stuck.
func (d found) look(ctx context.Context, group string) (client.Status, error) {
	ctx, cancel := context.WithTimeout(ctx, statusTimeout)
	defer cancel()
	status, err := d.Status(ctx, group)
	var stuck []string
	for _, g := range status.Groups {
		if group == "" && g.Formed && g.OldestSeconds > stuckAfter.Seconds() && !slices.Contains(stuck, g.Name) && len(stuck) < maxDiagnosed {
			stuck = append(stuck, g.Name)
			closer, _ := d.Status(ctx, g.Name) // the rest is worth showing without it
			status.Diagnoses = append(status.Diagnoses, closer.Diagnoses...)
		}
	}
	return status, err
}

func (d found) title(s client.Status) string {
	title := fmt.Sprintf("node %s, p2pd %s", s.Node, s.Version)
	if d.private != "" {
		title += ", a job's own at " + d.private
	}
	return printable(title)
}

func printStatus(out io.Writer, d found, s client.Status) {
	fmt.Fprintln(out, d.title(s))
	printProblems(out, s)
	printSection(out, "Members", memberRows(s))
	printSection(out, "Lost", lostRows(s.Lost))
	printAdvice(out, s)
	printSection(out, "Relayed for others", relayRows(s.Relay))
	printJobs(out, s.Elastic)
	if len(s.Groups) > 0 {
		fmt.Fprintln(out, "\nGroups")
	}
	for _, g := range s.Groups {
		state := "forming"
		if g.Formed {
			state = count(g.Pending, "operation") + " in flight"
		}
		printProse(out, "  ", fmt.Sprintf("%s, rank %d of %d: %s", g.Name, g.Rank, g.Size, state))
		for _, line := range g.Waiting {
			printProse(out, "    ", line)
		}
	}
	printFetches(out, s.Fetches)
	printConnections(out, s, nil)
	var recordings [][]string
	for _, r := range s.Recordings {
		recordings = append(recordings, []string{r.Owner, r.State, count(int(r.Records), "record")})
	}
	printSection(out, "Recordings", recordings)
	printSection(out, "Data", dataRows(s))
	printSection(out, "Links", linkRows(s.Links))
}

// printProblems includes the jobs, groups and connections that are held up.
func printProblems(out io.Writer, s client.Status) {
	problems := slices.Concat(s.Problems, jobProblems(s.Elastic), fetchProblems(s.Fetches))
	for _, d := range s.Diagnoses {
		if d.Cause != "" {
			problems = append(problems, fmt.Sprintf("in group %q, %s", d.Name, d.Cause))
		}
	}
	for _, h := range s.Holdups {
		if h.Seconds > stuckAfter.Seconds() {
			problems = append(problems, h.Cause)
		}
	}
	if len(problems) > 0 {
		fmt.Fprintln(out, "\nProblems")
	}
	for _, problem := range problems {
		printProse(out, "  ", problem)
	}
}

func printGroup(out io.Writer, s client.Status) {
	for i, d := range s.Diagnoses {
		if i > 0 {
			fmt.Fprintln(out)
		}
		fmt.Fprintf(out, "group %s, %s\n", printable(d.Name), count(len(d.Ranks), "rank"))
		printProse(out, "", cmp.Or(d.Cause, "no rank is waiting for another"))
		printSection(out, "Ranks", rankRows(d))
	}
	printProblems(out, client.Status{Problems: s.Problems})
	for _, g := range s.Groups {
		if g.Formed && len(g.Waiting) > 0 {
			fmt.Fprintf(out, "\nRank %d, on this node\n", g.Rank)
			for _, line := range g.Waiting {
				printProse(out, "  ", line)
			}
		}
	}
}

func rankRows(d client.Diagnosis) [][]string {
	rows := [][]string{{"RANK", "NODE", "STATE", "QUEUE", "LAST OPERATION"}}
	for _, r := range d.Ranks {
		state, last := r.State, r.Last.String()
		if state == "waiting" {
			state = fmt.Sprint("waits for ", r.WaitsFor[0])
			if len(r.WaitsFor) > 1 {
				state += ", …"
			}
		}
		if slices.Contains(d.Roots, r.Rank) {
			state += " (root)"
		}
		if r.Last == nil {
			last = "-"
		}
		rows = append(rows, []string{strconv.Itoa(r.Rank), cmp.Or(r.Node, "-"), state, strconv.Itoa(r.Queued), last})
	}
	return rows
}

func dataRows(s client.Status) (rows [][]string) {
	if c := s.Compression; c.OriginalBytes > 0 {
		rows = append(rows, []string{"compression", fmt.Sprintf("%s: saved %s of the %s that it was used on", c.Mode, bytesText(c.SavedBytes), bytesText(c.OriginalBytes))})
	}
	if s.Relay.Bytes > 0 {
		rows = append(rows, []string{"relay", bytesText(s.Relay.Bytes) + " passed on for others"})
	}
	if st := s.Store; st.UsedBytes > 0 {
		rows = append(rows, []string{"store", fmt.Sprintf("%s, in %s of %s", count(st.Versions, "version"), bytesText(st.UsedBytes), bytesText(st.LimitBytes))})
	}
	return rows
}

func linkRows(links []client.LinkStatus) (rows [][]string) {
	for _, l := range links {
		l.Transport = carrierText(l)
		if !l.Encrypted {
			l.Transport += " plain"
		}
		if l.Stalled {
			l.Role += " (stalled)"
		}
		rows = append(rows, []string{
			l.Peer, strconv.Itoa(l.Tag), l.Role, l.Transport, l.Interface, l.Congestion, secondsText(l.RTTSeconds), bytesText(l.SentBytes), bytesText(l.ReceivedBytes),
		})
	}
	return withHeader(rows, "PEER", "TAG", "ROLE", "TRANSPORT", "INTERFACE", "CC", "RTT", "SENT", "RECEIVED")
}

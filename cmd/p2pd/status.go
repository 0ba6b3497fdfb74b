package main

import (
	"context"
	"fmt"
	"io"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"p2pd/client"
)

// statusTimeout keeps a frozen daemon from hanging the command that is meant to diagnose it.
const statusTimeout = 10 * time.Second

func statusCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "status", Short: "Show members, groups and links, and what is waiting for what", Args: takes(0, 0)}
	group := cmd.Flags().String("group", "", "show only the group with this `name`")
	asJSON := cmd.Flags().Bool("json", false, "print JSON")
	return attached(cmd, func(cmd *cobra.Command, d *client.Daemon, _ []string) error {
		ctx, cancel := context.WithTimeout(cmd.Context(), statusTimeout)
		defer cancel()
		status, err := d.Status(ctx, *group)
		switch {
		case err != nil:
			return err
		case *asJSON:
			return printJSON(cmd.OutOrStdout(), status)
		case *group != "" && len(status.Groups) == 0:
			return fmt.Errorf("no client on node %q is in group %q", status.Node, *group)
		}
		printStatus(cmd.OutOrStdout(), status)
		return nil
	})
}

func printStatus(out io.Writer, s client.Status) {
	fmt.Fprintf(out, "node %s, p2pd %s\n", printable(s.Node), s.Version)
	section := func(title string, rows [][]string) {
		if len(rows) > 0 {
			fmt.Fprintf(out, "\n%s\n", title)
			printTable(out, rows)
		}
	}
	var problems [][]string
	for _, problem := range s.Problems {
		problems = append(problems, []string{problem})
	}
	section("Problems", problems)
	section("Members", memberRows(s.Members))
	section("Lost", memberRows(s.Lost))
	section("Groups", groupRows(s.Groups))
	section("Links", linkRows(s.Links))
}

func memberRows(members []client.Member) (rows [][]string) {
	for _, m := range members {
		rows = append(rows, []string{m.Name, strings.Join(m.Addresses, " ")})
	}
	return rows
}

func groupRows(groups []client.GroupStatus) (rows [][]string) {
	for _, g := range groups {
		state := "forming"
		if g.Formed {
			state = count(g.Pending, "operation") + " in flight"
		}
		rows = append(rows, []string{fmt.Sprintf("%s, rank %d of %d: %s", g.Name, g.Rank, g.Size, state)})
		for _, line := range g.Waiting {
			rows = append(rows, []string{"  " + line})
		}
	}
	return rows
}

func linkRows(links []client.LinkStatus) (rows [][]string) {
	if len(links) > 0 {
		rows = append(rows, []string{"PEER", "TAG", "ROLE", "TRANSPORT", "INTERFACE", "CONGESTION", "RTT", "SENT", "RECEIVED"})
	}
	for _, l := range links {
		if !l.Encrypted {
			l.Transport += " (plain)"
		}
		if l.Stalled {
			l.Role += " (stalled)"
		}
		rtt := fmt.Sprintf("%.2f ms", 1e3*l.RTTSeconds)
		rows = append(rows, []string{
			l.Peer, strconv.Itoa(l.Tag), l.Role, l.Transport, l.Interface, l.Congestion, rtt, bytesText(l.SentBytes), bytesText(l.ReceivedBytes),
		})
	}
	return rows
}

func benchCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "bench NODE", Short: "Measure the links to a node, which need only be running", Args: takes(1, 1)}
	var duration time.Duration
	cmd.Flags().Var(parsed(&duration, parseDuration, "3s"), "duration", "`time` for which to send")
	asJSON := cmd.Flags().Bool("json", false, "print JSON")
	return attached(cmd, func(cmd *cobra.Command, d *client.Daemon, args []string) error {
		result, err := d.Bench(cmd.Context(), args[0], duration)
		if err != nil {
			return err
		}
		if *asJSON {
			return printJSON(cmd.OutOrStdout(), result)
		}
		elapsed := time.Duration(result.Seconds * float64(time.Second))
		fmt.Fprintf(cmd.OutOrStdout(), "%s to %s: %s in %.1f s over %s\n\n",
			rateText(result.Bytes, elapsed), printable(args[0]), bytesText(result.Bytes), result.Seconds, count(len(result.Links), "link"))
		printShares(cmd.OutOrStdout(), result.Links)
		return nil
	})
}

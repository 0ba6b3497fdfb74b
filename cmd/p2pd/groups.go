package main

// This is groups as status and top show them: those of the whole cluster, this node's ranks, and one group rank by rank.

import (
	"cmp"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"

	"github.com/dustin/go-humanize/english"

	"p2pd/client"
	"p2pd/internal/proto"
)

// These keep a large cluster to a screen or two. The JSON has more.
const (
	maxGroupsInStatus, maxGroupsInTop = 32, 12
	maxGroupProblems, maxSilentNamed  = 8, 8
	maxNodesNamed, maxHoldersNamed    = 3, 2
	maxWaitsOfFamily                  = 4
	maxNameWidth                      = 48
)

// groupProblems tells what holds up each of the groups that have waited longest.
func groupProblems(cluster *client.ClusterStatus) (problems []string) {
	for _, g := range cluster.Groups {
		if g.Cause != "" && g.WaitingSeconds > stuckAfter.Seconds() {
			problems = append(problems, fmt.Sprintf("in group %s, %s", proto.GroupTitle(g.Name, g.Description), g.Cause))
		}
	}
	if more := len(problems) - maxGroupProblems; more > 0 {
		problems = append(problems[:maxGroupProblems], fmt.Sprintf("and so on in %s: `p2pd status --group NAME` explains any one", count(more, "more group")))
	}
	return problems
}

func silenceProblems(silent []proto.SilentNode) (problems []string) {
	for _, s := range silent[:min(len(silent), maxSilentNamed)] {
		problems = append(problems, fmt.Sprintf("node %q did not answer, so its groups may be missing here: %s", s.Node, s.Cause))
	}
	if more := len(silent) - maxSilentNamed; more > 0 {
		problems = append(problems, fmt.Sprintf("%s did not answer either, which --json names", count(more, "more node")))
	}
	return problems
}

func printClusterGroups(out io.Writer, cluster *client.ClusterStatus, most int) {
	shown := cluster.Groups[:min(len(cluster.Groups), most)]
	var rows [][]string
	for _, g := range shown {
		rows = append(rows, []string{shortened(g.Name), cmp.Or(shortened(g.Description), "-"), strconv.Itoa(g.Size), groupNodesText(g), groupStateText(g)})
	}
	rows = withHeader(rows, "GROUP", "DESCRIPTION", "RANKS", "NODES", "STATE")
	if !slices.ContainsFunc(shown, func(g client.ClusterGroup) bool { return g.Description != "" }) {
		rows = withoutColumn(rows, 1)
	}
	title := "Groups in the cluster"
	if cluster.AgeSeconds >= 1 {
		title += ", " + secondsText(cluster.AgeSeconds) + " ago"
	}
	printSection(out, title, rows)

	switch more := len(cluster.Groups) - len(shown); {
	case cluster.UnlistedGroups > 0:
		fmt.Fprintf(out, "  and about %d more, which have waited less\n", more+cluster.UnlistedGroups)
	case more > 0:
		printMore(out, more)
	}
}

// shortened leaves out the middle of a long name, since names mostly differ at their ends.
func shortened(name string) string {
	letters := []rune(name)
	if len(letters) <= maxNameWidth {
		return name
	}
	return string(letters[:maxNameWidth/2]) + "…" + string(letters[len(letters)-maxNameWidth/2+1:])
}

func groupNodesText(g client.ClusterGroup) string {
	names := strings.Join(g.Nodes, " ")
	if g.NodeCount > maxNodesNamed || len(names) > maxNameWidth/2 {
		return count(g.NodeCount, "node")
	}
	return names
}

func groupStateText(g client.ClusterGroup) string {
	waited := secondsText(g.WaitingSeconds)
	switch {
	case g.State == proto.GroupHeldUp:
		return fmt.Sprintf("held up %s by %s", waited, holdersText(g))
	case g.State == proto.GroupForming && len(g.HeldUpBy) > 0:
		return fmt.Sprintf("forming for %s, lacks %s", waited, holdersText(g))
	case g.State == proto.GroupForming || g.State == proto.GroupWaiting:
		return g.State + " for " + waited
	}
	return g.State
}

func holdersText(g client.ClusterGroup) string {
	var names []string
	for _, h := range g.HeldUpBy[:min(len(g.HeldUpBy), maxHoldersNamed)] {
		names = append(names, holderText(g, h))
	}
	if len(g.HeldUpBy) > maxHoldersNamed {
		names = append(names, "others")
	}
	return english.WordSeries(names, "and")
}

func holderText(g client.ClusterGroup, h client.Holder) string {
	text := h.NameWithPID()
	if h.Node != "" {
		text += " on " + h.Node
	}
	// A rank's number means something only within its own group.
	if h.Role == "" && h.Group != g.Name {
		text += " in " + shortened(h.Group)
	}
	return text
}

// localRank is a rank on this node, or all that one process has in a family of groups.
type localRank struct {
	client.GroupStatus
	groups int
}

func (r localRank) process() proto.RankProcess {
	return proto.RankProcess{Rank: r.Rank, Role: r.Role, PID: r.PID}
}

// localRanks puts first those that have waited long, and leaves the rest in order.
func localRanks(groups []client.GroupStatus) (ranks []*localRank) {
	longWait := func(g client.GroupStatus) float64 {
		if g.OldestSeconds < stuckAfter.Seconds() {
			return 0
		}
		return g.OldestSeconds
	}
	groups = slices.SortedStableFunc(slices.Values(groups), func(a, b client.GroupStatus) int { return cmp.Compare(longWait(b), longWait(a)) })

	type member struct {
		family, role string
		pid          int
	}
	members := map[member]*localRank{}
	for _, g := range groups {
		if g.Family == "" {
			ranks = append(ranks, &localRank{g, 1})
			continue
		}
		key := member{g.Family, g.Role, g.PID}
		if members[key] == nil {
			members[key] = &localRank{GroupStatus: client.GroupStatus{Name: g.Family, Family: g.Family, Rank: g.Rank, Role: g.Role, PID: g.PID, Last: g.Last}}
			ranks = append(ranks, members[key])
		}
		members[key].add(g)
	}
	return ranks
}

// add counts one more group of the family. Receives that are only posted ahead would drown the real waits, and are left out.
func (r *localRank) add(g client.GroupStatus) {
	r.groups++
	r.Formed = r.Formed || g.Formed
	r.Pending += g.Pending
	r.Queued += g.Queued
	if g.OldestSeconds > 0 && len(g.Waiting) > 0 && len(r.Waiting) < maxWaitsOfFamily {
		r.Waiting = append(r.Waiting, fmt.Sprintf("in %s: %s", g.Name, g.Waiting[0]))
	}
}

func printLocalRanks(out io.Writer, s client.Status) {
	ranks := localRanks(s.Groups)
	if len(ranks) > 0 {
		fmt.Fprintln(out, "\nRanks on this node")
	}
	shown := ranks[:min(len(ranks), maxGroupsInStatus)]
	for _, r := range shown {
		who := fmt.Sprintf("%s of %d", r.process().Name(), r.Size)
		if r.Family != "" {
			who = fmt.Sprintf("%s in %s", r.process().Name(), count(r.groups, "group"))
		}
		if r.PID != 0 {
			who += fmt.Sprintf(" (pid %d)", r.PID)
		}
		state := "forming"
		if r.Formed {
			state = count(r.Pending, "operation") + " in flight"
		}
		printProse(out, "  ", fmt.Sprintf("%s, %s: %s", r.Name, who, state))
		for _, line := range r.Waiting {
			printProse(out, "    ", line)
		}
	}
	printMore(out, len(ranks)-len(shown))
	if s.UnlistedRanks > 0 {
		fmt.Fprintf(out, "  This leaves out the %s that have waited least.\n", count(s.UnlistedRanks, "rank"))
	}
}

// printLocalTable is for `p2pd top`, which has one line for each rank.
func printLocalTable(out io.Writer, groups []client.GroupStatus) {
	ranks := localRanks(groups)
	shown := ranks[:min(len(ranks), maxGroupsInTop)]
	var rows [][]string
	for _, r := range shown {
		last := r.Last.String()
		if !r.Formed {
			last = "joining"
		}
		rows = append(rows, []string{shortened(r.Name), cmp.Or(r.Role, strconv.Itoa(r.Rank)), pidText(r.PID), strconv.Itoa(r.Queued), last})
	}
	printSection(out, "Ranks on this node", withHeader(rows, "GROUP", "RANK", "PID", "QUEUED", "LAST OPERATION"))
	printMore(out, len(ranks)-len(shown))
}

func pidText(pid int) string {
	if pid == 0 {
		return "-"
	}
	return strconv.Itoa(pid)
}

func groupHeading(d client.Diagnosis) string {
	if d.Description == "" {
		return printable(d.Name)
	}
	return printable(fmt.Sprintf("%s (%s)", d.Name, d.Description))
}

func printGroup(out io.Writer, s client.Status) {
	for i, d := range s.Diagnoses {
		if i > 0 {
			fmt.Fprintln(out)
		}
		fmt.Fprintf(out, "group %s, %s\n", groupHeading(d), count(len(d.Ranks), "rank"))
		printProse(out, "", cmp.Or(d.Cause, "no rank is waiting for another"))
		printSection(out, "Ranks", rankRows(d))
	}
	printProblems(out, client.Status{Problems: s.Problems})
	for _, g := range s.Groups {
		if !g.Formed || g.OldestSeconds == 0 || len(g.Waiting) == 0 {
			continue
		}
		fmt.Fprintf(out, "\nRank %d of %s, on this node\n", g.Rank, printable(g.Name))
		for _, line := range g.Waiting {
			printProse(out, "  ", line)
		}
	}
}

func rankRows(d client.Diagnosis) [][]string {
	rows := [][]string{{"RANK", "NODE", "PID", "STATE", "QUEUED", "LAST OPERATION"}}
	for _, r := range d.Ranks {
		state, last := r.State, r.Last.String()
		if state == "waiting" {
			state = fmt.Sprint("waits for ", r.WaitsFor[0])
			if len(r.WaitsFor) > 1 {
				state += ", …"
			}
		}
		if slices.Contains(d.Roots, r.Rank) {
			state += " (cause)"
		}
		if r.Last == nil {
			last = "-"
		}
		rank := strconv.Itoa(r.Rank)
		if r.Role != "" {
			rank += " (" + r.Role + ")"
		}
		rows = append(rows, []string{rank, cmp.Or(r.Node, "-"), pidText(r.PID), state, strconv.Itoa(r.Queued), last})
	}
	return rows
}

package main

// Elastic jobs, as `p2pd status` and `p2pd top` show them.

import (
	"cmp"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"

	"p2pd/client"
	"p2pd/internal/abridge"
	"p2pd/internal/proto"
)

// These are fewer than the JSON has.
const maxDeparturesShown, maxLaggardsNamed = 5, 4

// allJobs has this node's first, and then those of the rest of the cluster.
func allJobs(s client.Status) []client.ElasticStatus {
	if s.Cluster == nil {
		return s.Elastic
	}
	return slices.Concat(s.Elastic, s.Cluster.Elastic)
}

func printJobs(out io.Writer, s client.Status) {
	for _, job := range allJobs(s) {
		fmt.Fprintf(out, "\nElastic job %s\n", printable(job.Name))
		printProse(out, "  ", jobSummary(job))
		if why := cmp.Or(job.Why, laggardsText(job)); why != "" {
			printProse(out, "  ", why)
		}
		printTable(out, jobMemberRows(job.Members))
		for _, d := range job.Departed[max(0, len(job.Departed)-maxDeparturesShown):] {
			printProse(out, "  ", fmt.Sprintf("departed (%s): pid %d on node %s", d.Cause, d.PID, d.Node))
		}
	}
	if s.Cluster != nil && s.Cluster.UnlistedElastic > 0 {
		fmt.Fprintf(out, "\nOther nodes have %s.\n", count(s.Cluster.UnlistedElastic, "more elastic job"))
	}
}

// laggardsText names the members that are behind, if others are waiting for them.
func laggardsText(job client.ElasticStatus) string {
	isCommitting := func(m client.ElasticMember) bool { return m.State == "committing" }
	isRegrouping := func(m client.ElasticMember) bool { return m.State == "regrouping" }
	call, behind := "commit", "in step"
	if !slices.ContainsFunc(job.Members, isCommitting) {
		call, behind = "regroup", "between steps"
	}

	var names []string
	for _, m := range job.Members {
		if m.State == behind {
			names = append(names, proto.RankProcess{Rank: m.Rank, PID: m.PID}.NameWithPID()+" on "+m.Node)
		}
	}
	someWait := slices.ContainsFunc(job.Members, isCommitting) || slices.ContainsFunc(job.Members, isRegrouping)
	if len(names) == 0 || !someWait {
		return ""
	}
	return fmt.Sprintf("the others are waiting for %s to %s", abridge.List(names, maxLaggardsNamed), call)
}

func jobSummary(job client.ElasticStatus) string {
	if job.ID == "" {
		return job.State
	}
	parts := []string{fmt.Sprintf("%s at step %d", job.State, job.Step), fmt.Sprintf("%s (min_size %d)", count(len(job.Members), "member"), job.MinSize)}
	if job.Candidates > 0 {
		parts = append(parts, fmt.Sprintf("%d more waiting to join", job.Candidates))
	}
	changes := []string{count(int(job.Joins), "join"), count(int(job.Departures), "departure"), count(int(job.FailedSteps), "failed step")}
	return fmt.Sprintf("%s; %s; id %s", strings.Join(parts, ", "), strings.Join(changes, ", "), job.ID)
}

func jobMemberRows(members []client.ElasticMember) (rows [][]string) {
	for _, m := range members {
		state := m.State
		if !m.Holds {
			state += ", newcomer"
		}
		rows = append(rows, []string{strconv.Itoa(m.Rank), m.Node, strconv.Itoa(m.PID), state})
	}
	return withHeader(rows, "RANK", "NODE", "PID", "STATE")
}

// jobProblems lists the jobs that cannot go on, and the names that two jobs have.
func jobProblems(jobs []client.ElasticStatus) (problems []string) {
	for _, job := range jobs {
		if job.State == "no majority" || job.State == "waiting" {
			problems = append(problems, fmt.Sprintf("elastic job %q waits: %s", job.Name, job.Why))
		}
		for _, rival := range job.Rivals {
			problems = append(problems, fmt.Sprintf("two elastic jobs are named %q, and will never merge: %s on node %q, and %s on node %q", job.Name, job.ID, job.Node, rival.ID, rival.Node))
		}
	}
	return problems
}

// jobRows is for `p2pd top`, which has one line for each.
func jobRows(jobs []client.ElasticStatus) (rows [][]string) {
	for _, job := range jobs {
		rows = append(rows, []string{job.Name, job.State, fmt.Sprint(job.Step), strconv.Itoa(len(job.Members)), fmt.Sprint(job.FailedSteps)})
	}
	return withHeader(rows, "JOB", "STATE", "STEP", "MEMBERS", "FAILED STEPS")
}

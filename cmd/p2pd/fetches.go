package main

// Fetches of weights, as status, top and a profile's summary show them.

import (
	"fmt"
	"io"
	"slices"
	"strconv"
	"time"

	"p2pd/client"
	"p2pd/internal/abridge"
	"p2pd/internal/proto"
)

const (
	// maxInCell keeps a row on the screen when there are many processes or sources.
	maxInCell = 3
	// stalledAfter is long enough for a large piece on a slow link.
	stalledAfter = 3 * time.Second
)

// allFetches has this node's first.
func allFetches(s client.Status) []client.FetchStatus {
	if s.Cluster == nil {
		return s.Fetches
	}
	return slices.Concat(s.Fetches, s.Cluster.Fetches)
}

// printFetches puts the version last, since its number is long and a narrow screen loses the end of a row.
func printFetches(out io.Writer, fetches []client.FetchStatus) {
	header := []string{"WEIGHTS", "NODE", "PIDS", "TIME", "PROGRESS", "RATE", "FROM", "VERSION"}
	printListing(out, "Fetches", fetches, header, func(f client.FetchStatus) []string {
		rate := "-"
		if f.State == proto.FetchReceiving {
			rate = speedText(f.BytesPerSecond)
		}
		sources := sourcesText(f.Sources, f.ReusedBytes)
		return []string{f.Name, f.Node, pidsText(f.PIDs), secondsText(f.Seconds), fetchProgress(f), rate, sources, wantedVersion(f)}
	})
}

func fetchProgress(f client.FetchStatus) string {
	switch f.State {
	case proto.FetchReceiving:
		return fmt.Sprintf("%d%% of %s", 100*f.Bytes/max(f.TotalBytes, 1), bytesText(f.TotalBytes))
	case proto.FetchStarting:
		return "starting"
	case proto.FetchComparing:
		return "comparing its folder"
	case proto.FetchQueued:
		return "waiting for room"
	}
	return "waiting for a version"
}

func wantedVersion(f client.FetchStatus) string {
	switch {
	case f.Version != 0:
		return fmt.Sprint(f.Version)
	case f.NewerThan != 0:
		return fmt.Sprint("after ", f.NewerThan)
	}
	return "any"
}

func pidsText(pids []int) string {
	if len(pids) == 0 {
		return "-"
	}
	texts := make([]string, len(pids))
	for i, pid := range pids {
		texts[i] = strconv.Itoa(pid)
		if pid == 0 {
			texts[i] = "?"
		}
	}
	return abridge.List(texts, maxInCell)
}

func sourcesText(sources []proto.FetchSource, reused int64) string {
	var texts []string
	for _, source := range sources {
		texts = append(texts, fmt.Sprintf("%s (%s)", source.Node, bytesText(source.Bytes)))
	}
	if reused > 0 {
		texts = append(texts, fmt.Sprintf("an earlier version (%s)", bytesText(reused)))
	}
	if len(texts) == 0 {
		return "-"
	}
	return abridge.List(texts, maxInCell)
}

// fetchProblems tells of the downloads that have stalled. A wait for a version is no problem, since workers do that all day.
func fetchProblems(fetches []client.FetchStatus) (problems []string) {
	for _, f := range fetches {
		if f.State != proto.FetchReceiving || f.IdleSeconds < stalledAfter.Seconds() {
			continue
		}
		var awaited []string
		for _, source := range f.Sources {
			if source.Awaited {
				awaited = append(awaited, fmt.Sprintf("node %q", source.Node))
			}
		}

		cause := "it is looking for a node that can send the rest"
		if len(awaited) > 0 {
			cause = "it is waiting for " + abridge.List(awaited, maxInCell)
		}
		problems = append(problems, fmt.Sprintf("node %q has received nothing of %q for %s: %s", f.Node, f.Name, secondsText(f.IdleSeconds), cause))
	}
	return problems
}

func printFetchSummary(out io.Writer, fetches []proto.FetchSummary) {
	header := []string{"WEIGHTS", "NODE", "FETCHES", "WAITING", "RECEIVING", "RATE", "FROM"}
	printListing(out, "Fetches: time waiting for a version, and receiving it", fetches, header, func(f proto.FetchSummary) []string {
		calls := strconv.Itoa(f.Count)
		if f.Errors > 0 {
			calls += fmt.Sprintf(", %d failed", f.Errors)
		}
		if f.Unfinished > 0 {
			calls += fmt.Sprintf(", %d unfinished", f.Unfinished)
		}
		rate := "-"
		if f.ReceivingSeconds > 0 {
			rate = speedText(float64(f.Bytes) / f.ReceivingSeconds)
		}
		return []string{f.Name, f.Node, calls, secondsText(f.WaitingSeconds), secondsText(f.ReceivingSeconds), rate, sourcesText(f.Sources, f.ReusedBytes)}
	})
}

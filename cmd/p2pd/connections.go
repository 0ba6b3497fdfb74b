package main

// NCCL gives two processes a connection for each channel and communicator, so the tables have a row for all that go one way.

import (
	"cmp"
	"fmt"
	"io"
	"slices"
	"strconv"

	"p2pd/client"
	"p2pd/internal/proto"
)

// maxPairsListed keeps the links on the screen.
const maxPairsListed = 24

// pair is a process and its peer, in one direction.
type pair struct {
	process, peer client.Process
	direction     string
}

func (p pair) cells() []string {
	way := "from "
	if p.direction == proto.Direction(true) {
		way = "to "
	}
	peer := "a sender"
	if p.peer.Node != "" {
		peer = shortName(p.peer) + " on " + p.peer.Node
	}
	return []string{shortName(p.process), way + peer}
}

func shortName(p client.Process) string {
	if p.Rank >= 0 {
		return fmt.Sprint("rank ", p.Rank)
	}
	return cmp.Or(p.Label, "a process")
}

func comparePairs(a, b pair) int {
	return cmp.Or(a.process.Compare(b.process), a.peer.Compare(b.peer), cmp.Compare(b.direction, a.direction))
}

// pairStatus sums up the connections of a pair.
type pairStatus struct {
	pair
	connections                 int
	bytes                       int64
	queuedBytes, queuedRequests int64
	rate                        float64
	// worst is the connection whose state is shown.
	worst client.ConnectionStatus
}

// concern orders connections by how much their state is worth showing. Short waits are part of any job.
func concern(c client.ConnectionStatus) float64 {
	seconds := c.UnpolledSeconds
	if c.WaitsFor != "" {
		seconds = c.WaitingSeconds
	}
	if c.State != "connected" {
		seconds++
	}
	return seconds
}

// sumUpPairs puts those that wait longest first.
func sumUpPairs(connections []client.ConnectionStatus, rates map[connectionID]float64) (pairs []*pairStatus) {
	byPair := map[pair]*pairStatus{}
	for _, c := range connections {
		key := pair{c.Process, c.Peer, c.Direction}
		p := byPair[key]
		if p == nil {
			p = &pairStatus{pair: key, worst: c}
			byPair[key] = p
			pairs = append(pairs, p)
		}
		p.connections++
		p.bytes += c.Bytes
		p.queuedBytes += c.QueuedBytes
		p.queuedRequests += c.QueuedRequests
		p.rate += rates[connectionID{c.Name, c.Direction}]
		if concern(c) > concern(p.worst) {
			p.worst = c
		}
	}
	slices.SortFunc(pairs, func(a, b *pairStatus) int {
		return cmp.Or(cmp.Compare(concern(b.worst), concern(a.worst)), comparePairs(a.pair, b.pair))
	})
	return pairs
}

func stateText(c client.ConnectionStatus) string {
	wait := secondsText(c.WaitingSeconds)
	switch {
	case c.UnpolledSeconds > 0:
		return "not polled for " + secondsText(c.UnpolledSeconds)
	case c.WaitsFor == "":
		return c.State
	case c.State != "connected":
		return c.State + ", waits " + wait
	case c.WaitsFor == proto.OnUnknown:
		return "waits " + wait
	}
	return fmt.Sprintf("waits %s for the %s", wait, c.WaitsFor)
}

// connectionID names an end. The other may be on the same node.
type connectionID struct{ name, direction string }

// printConnections shows rates in place of totals, if it is given any. They are in bytes a second.
func printConnections(out io.Writer, s client.Status, rates map[connectionID]float64) {
	amountHeader := "MOVED"
	if rates != nil {
		amountHeader = "      SPEED"
	}

	pairs := sumUpPairs(s.Connections, rates)
	var rows [][]string
	for _, p := range pairs[:min(len(pairs), maxPairsListed)] {
		amount := bytesText(p.bytes)
		if rates != nil {
			amount = speedCell(p.rate)
		}
		queue := count(int(p.queuedRequests), "request") + ", " + bytesText(p.queuedBytes)
		rows = append(rows, append(p.cells(), strconv.Itoa(p.connections), amount, queue, stateText(p.worst)))
	}
	printSection(out, "NCCL connections on this node", withHeader(rows, "PROCESS", "PEER", "COUNT", amountHeader, "PENDING", "STATE"))

	printMore(out, len(pairs)-maxPairsListed)
	if s.UnlistedConnections > 0 {
		fmt.Fprintf(out, "  This leaves out the %s that have waited least.\n", count(s.UnlistedConnections, "connection"))
	}
}

// pairSummary sums up what the connections of a pair did in a recording.
type pairSummary struct {
	pair
	connections    int
	bytes          int64
	queuedBytes    float64
	queuedRequests float64
	// worst is the connection that waited longest.
	worst proto.ConnectionSummary
}

func printConnectionSummary(out io.Writer, connections []proto.ConnectionSummary) {
	var pairs []*pairSummary
	byPair := map[pair]*pairSummary{}
	for _, c := range connections {
		key := pair{c.Process, c.Peer, c.Direction}
		p := byPair[key]
		if p == nil {
			p = &pairSummary{pair: key}
			byPair[key] = p
			pairs = append(pairs, p)
		}
		p.connections++
		p.bytes += c.Bytes
		p.queuedBytes += c.QueuedBytes.Mean
		p.queuedRequests += c.QueuedRequests.Mean
		if c.WaitedSeconds > p.worst.WaitedSeconds {
			p.worst = c
		}
	}
	slices.SortStableFunc(pairs, func(a, b *pairSummary) int { return cmp.Compare(b.worst.WaitedSeconds, a.worst.WaitedSeconds) })

	header := []string{"PROCESS", "PEER", "COUNT", "MOVED", "PENDING ON AVERAGE", "WAITED", "ON NETWORK"}
	printListing(out, "NCCL connections, longest waits first", pairs, header, func(p *pairSummary) []string {
		queue := fmt.Sprintf("%.1f requests, %s", p.queuedRequests, bytesText(int64(p.queuedBytes)))
		return append(p.cells(), strconv.Itoa(p.connections), bytesText(p.bytes), queue, secondsText(p.worst.WaitedSeconds), secondsText(p.worst.NetworkSeconds))
	})
}

package main

// This is the table of links in `p2pd top`: a row for each peer, or for each link.

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"

	"p2pd/client"
)

const (
	// The bars take what the other columns leave, within these bounds.
	narrowestBar, widestBar = 8, 40
	// Their scale follows the fastest row, and falls slowly, so that one that slows down is seen to. It is never below leastScale.
	scaleMemory, leastScale = 0.95, 1e6 / 8
)

type linkID struct {
	peer, remote string
	tag          int
}

func idOf(l client.LinkStatus) linkID { return linkID{l.Peer, l.Remote, l.Tag} }

// speed is in bytes a second.
type speed struct{ out, in float64 }

func (s speed) plus(other speed) speed { return speed{s.out + other.out, s.in + other.in} }
func (s speed) total() float64         { return s.out + s.in }

// linkMeter turns the links' counters into speeds.
type linkMeter struct {
	links                []client.LinkStatus
	speeds               map[linkID]speed
	peers                []*peerLinks
	linkScale, peerScale float64
}

// peerLinks sums up the links to one peer.
type peerLinks struct {
	name          string
	carriers      []string // such as "tcp eth0"
	data, stalled int
	queued        int
	roundTrip     float64 // the shortest, since a busy link's includes its queue
	speed         speed
}

// take is given the time since the last call, or 0 for the first.
func (m *linkMeter) take(links []client.LinkStatus, elapsed time.Duration) {
	before := map[linkID]client.LinkStatus{}
	for _, l := range m.links {
		before[idOf(l)] = l
	}
	m.links, m.speeds = links, map[linkID]speed{}
	m.linkScale = max(m.linkScale*scaleMemory, leastScale)
	m.peerScale = max(m.peerScale*scaleMemory, leastScale)

	if elapsed > 0 {
		perSecond := func(bytes int64) float64 { return float64(max(0, bytes)) / elapsed.Seconds() }
		for _, l := range links {
			earlier := before[idOf(l)]
			m.speeds[idOf(l)] = speed{perSecond(l.SentBytes - earlier.SentBytes), perSecond(l.ReceivedBytes - earlier.ReceivedBytes)}
			m.linkScale = max(m.linkScale, m.speeds[idOf(l)].total())
		}
	}

	m.peers = m.sumByPeer()
	for _, p := range m.peers {
		m.peerScale = max(m.peerScale, p.speed.total())
	}
}

// sumByPeer lists the peers that have data links first, since a small screen loses the last rows.
func (m *linkMeter) sumByPeer() (peers []*peerLinks) {
	byName := map[string]*peerLinks{}
	for _, l := range m.links {
		if byName[l.Peer] == nil {
			byName[l.Peer] = &peerLinks{name: l.Peer}
			peers = append(peers, byName[l.Peer])
		}
		byName[l.Peer].add(l, m.speeds[idOf(l)])
	}
	slices.SortFunc(peers, func(a, b *peerLinks) int {
		return cmp.Or(cmp.Compare(min(b.data, 1), min(a.data, 1)), cmp.Compare(a.name, b.name))
	})
	return peers
}

func (p *peerLinks) add(l client.LinkStatus, moving speed) {
	p.speed = p.speed.plus(moving)
	p.queued += l.Queued
	if l.Role != "control" {
		p.data++
	}
	if l.Stalled {
		p.stalled++
	}
	if l.RTTSeconds > 0 && (p.roundTrip == 0 || l.RTTSeconds < p.roundTrip) {
		p.roundTrip = l.RTTSeconds
	}
	if carrier := carrierText(l) + " " + l.Interface; !slices.Contains(p.carriers, carrier) {
		p.carriers = append(p.carriers, carrier)
	}
}

func (m *linkMeter) total() (sum speed) {
	for _, p := range m.peers {
		sum = sum.plus(p.speed)
	}
	return sum
}

func (m *linkMeter) peerRows(width int) (rows [][]string) {
	var shares []float64
	for _, p := range m.peers {
		path, links := slices.Min(p.carriers), strconv.Itoa(p.data)
		if len(p.carriers) > 1 {
			path += fmt.Sprint(" +", len(p.carriers)-1)
		}
		if p.stalled > 0 {
			links += fmt.Sprintf(" (%d stalled)", p.stalled)
		}
		rows = append(rows, []string{p.name, path, links, pingCell(p.roundTrip), strconv.Itoa(p.queued), speedCell(p.speed.out), speedCell(p.speed.in)})
		shares = append(shares, p.speed.total()/m.peerScale)
	}
	return withBars(withHeader(rows, "PEER", "PATH", "LINKS", "  PING", "QUEUED", "    SENDING", "  RECEIVING"), shares, width)
}

// linkRows lists data links first, since a small screen loses the last rows.
func (m *linkMeter) linkRows(width int) (rows [][]string) {
	links := slices.SortedStableFunc(slices.Values(m.links), compareRoles)
	var shares []float64
	for _, l := range links {
		role := l.Role
		if l.State != "up" {
			role += " " + l.State
		}
		moving := m.speeds[idOf(l)].total()
		rows = append(rows, []string{
			l.Peer, strconv.Itoa(l.Tag), role, carrierText(l) + " " + l.Interface, pingCell(l.RTTSeconds),
			strconv.FormatInt(l.Retransmits, 10), strconv.Itoa(l.Queued), speedCell(moving),
		})
		shares = append(shares, moving/m.linkScale)
	}
	return withBars(withHeader(rows, "PEER", "LINK", "ROLE", "PATH", "  PING", "RESENT", "QUEUED", "      SPEED"), shares, width)
}

// These have a fixed width, so that the columns stay put as the figures change.
func pingCell(seconds float64) string         { return fmt.Sprintf("%6s", secondsText(seconds)) }
func speedCell(bytesPerSecond float64) string { return fmt.Sprintf("%11s", speedText(bytesPerSecond)) }

// withBars ends each row below the header with a bar, filled to its share.
func withBars(rows [][]string, shares []float64, width int) [][]string {
	bar := min(max(width-tableWidth(rows)-2, narrowestBar), widestBar)
	for i, share := range shares {
		filled := int(math.Round(float64(bar) * share))
		row := rows[i+1]
		row[len(row)-1] += " " + strings.Repeat("█", filled) + strings.Repeat("·", bar-filled)
	}
	return rows
}

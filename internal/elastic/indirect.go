package elastic

// Two nodes may have no path to each other, and both have one to a third. The third remembers what their questions say of a job,
// and passes that on in its answers. So a member learns of a job that it cannot reach, and does not found a second one.

import (
	"maps"
	"slices"
	"time"
)

const (
	// creatorMemory is how long a node remembers a member that would found a job. Such a member asks at least once a second.
	creatorMemory = 5 * time.Second
	// maxIndirect bounds the names of jobs for which a node keeps indirect information.
	maxIndirect = 1024
)

// indirectInfo is what a node knows of a job's name only from other nodes' questions.
type indirectInfo struct {
	liveOn string // a node on which the job is live, or ""

	creator   ID // the lowest member that would found the job, or 0
	creatorOn string
}

// indirectEntry is indirect information, with the time until which each part holds.
type indirectEntry struct {
	indirectInfo
	liveUntil, creatorUntil time.Time
}

// noteQuestion remembers what another node's question says of its job.
func (e *Engine) noteQuestion(now time.Time, from string, m *seek) {
	entry, known := e.indirect[m.name]
	isLowest := m.seeker <= entry.creator || now.After(entry.creatorUntil)
	switch {
	case m.live:
		entry.liveOn = from
		entry.liveUntil = now.Add(rivalMemory)
	case m.create && isLowest:
		entry.creator = m.seeker
		entry.creatorOn = from
		entry.creatorUntil = now.Add(creatorMemory)
	default:
		return
	}

	if !known {
		maps.DeleteFunc(e.indirect, func(_ string, old indirectEntry) bool { return old.at(now) == indirectInfo{} })
	}
	if known || len(e.indirect) < maxIndirect {
		e.indirect[m.name] = entry
	}
}

// at returns the parts that still hold.
func (entry indirectEntry) at(now time.Time) (info indirectInfo) {
	if !now.After(entry.liveUntil) {
		info.liveOn = entry.liveOn
	}
	if !now.After(entry.creatorUntil) {
		info.creator, info.creatorOn = entry.creator, entry.creatorOn
	}
	return info
}

// isOutOfReach reports whether a node is live in the cluster and does not answer. Only then does what others say of it count.
func (s *search) isOutOfReach(node string) bool {
	_, isLive := slices.BinarySearch(s.member.engine.nodes, node)
	return isLive && !s.hasAnswered(node)
}

// liveOutOfReach returns a node out of reach on which another has heard that the job is live, or "".
func (s *search) liveOutOfReach() string {
	for _, node := range slices.Sorted(maps.Keys(s.answers)) {
		liveOn := s.answers[node].indirect.liveOn
		if s.isOutOfReach(liveOn) {
			return liveOn
		}
	}
	return ""
}

package weights

import (
	"cmp"
	"maps"
	"slices"
	"time"
)

const (
	// maxHistories bounds the names that a node remembers. It forgets the stalest, which other nodes can tell it of again.
	maxHistories = 4096
	// maxRecords is how many versions of a name are remembered beyond those that are held, and maxDeleted how many single deletions.
	maxRecords = 4
	maxDeleted = 256
)

// record says that a version exists. Every node is told, so that one which is lost is not mistaken for one that never was.
type record struct {
	Key
	Number    int64
	ID        uint64 // the XXH3-64 of its manifest
	Origin    string // the node that committed it
	Bytes     int64
	Tensors   int
	Published time.Time
}

func (r record) sameVersion(other record) bool { return r.ID == other.ID }

// news is what nodes tell each other of a name. Two of them merge alike in any order.
type news struct {
	Records []record // oldest first
	Deleted []int64
	Through int64 // all versions up to this are deleted
}

// history is all the news that this node has had of a name.
type history struct {
	news
	used time.Time
	// raised is when highest last rose. Only the time since then is used, so no change of the clock affects it.
	raised time.Time
	// alone is the last number that this node gave out while no other answered.
	alone int64
}

func (h *history) isDeleted(number int64) bool {
	return h != nil && (number <= h.Through || slices.Contains(h.Deleted, number))
}

func (h *history) highest() int64 {
	if h == nil {
		return 0
	}
	highest := slices.Max(append([]int64{h.Through}, h.Deleted...))
	for _, rec := range h.Records {
		highest = max(highest, rec.Number)
	}
	return highest
}

func (h *history) endsAlone() bool { return h != nil && h.alone != 0 && h.alone == h.highest() }

// clock is the time in milliseconds by the clock that the highest number came from, at the least.
func (h *history) clock() int64 {
	if h == nil || h.raised.IsZero() {
		return 0
	}
	return h.highest()/numbersPerMillisecond + time.Since(h.raised).Milliseconds()
}

func sortRecords(records []record) []record {
	slices.SortFunc(records, func(a, b record) int { return cmp.Or(cmp.Compare(a.Number, b.Number), cmp.Compare(a.ID, b.ID)) })
	return slices.CompactFunc(records, record.sameVersion)
}

func last[T any](list []T, most int) []T { return list[max(0, len(list)-most):] }

// learn merges news into a name's history, and wakes the fetches that wait for a version. It needs s.mu.
func (s *Store) learn(key Key, n news) {
	if len(n.Records) == 0 && len(n.Deleted) == 0 && n.Through == 0 {
		return
	}
	h := s.history(key)
	highest, known := h.highest(), h.Records

	deleted := slices.Concat(h.Deleted, n.Deleted)
	slices.Sort(deleted)
	h.Deleted = last(slices.Compact(deleted), maxDeleted)
	h.Through = max(h.Through, n.Through)

	records := slices.Concat(h.Records, n.Records)
	records = slices.DeleteFunc(records, func(rec record) bool { return h.isDeleted(rec.Number) })
	records = sortRecords(records)
	h.Records = slices.Clone(last(records, maxRecords))
	if h.highest() > highest {
		h.raised = time.Now()
	}

	for _, r := range s.named[key] {
		switch {
		case h.isDeleted(r.Number):
			r.delete()
		case slices.ContainsFunc(records, r.sameVersion):
			r.hidden = false
		}
	}
	s.sweep(key)

	if !slices.EqualFunc(known, h.Records, record.sameVersion) {
		s.wakeWaiters()
	}
}

// history returns a name's history, which it starts if need be. It needs s.mu.
func (s *Store) history(key Key) *history {
	if s.histories[key] == nil {
		s.forgetStalest()
		s.histories[key] = &history{}
	}
	s.histories[key].used = time.Now()
	return s.histories[key]
}

// forgetStalest makes room for one more history.
func (s *Store) forgetStalest() {
	if len(s.histories) < maxHistories {
		return
	}
	byUse := func(a, b Key) int { return s.histories[a].used.Compare(s.histories[b].used) }
	delete(s.histories, slices.MinFunc(slices.Collect(maps.Keys(s.histories)), byUse))
}

package weights

import (
	"cmp"
	"slices"
	"time"
)

const (
	// maxShelves bounds the names that a node remembers. It forgets the stalest, which other nodes can tell it of again.
	maxShelves = 4096
	// maxRecords is how many versions of a name are remembered beyond those that are held, and maxDeleted how many single deletions.
	maxRecords, maxDeleted = 4, 256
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

// history is what is known of a name. Two of them merge alike in any order.
type history struct {
	Records []record // oldest first
	Deleted []int64
	Through int64 // all versions up to this are deleted
}

type shelf struct {
	history
	used time.Time
	// raised is when highest last rose. Only the time since then is used, so no change of the clock affects it.
	raised time.Time
	// alone is the last number that this node gave out while no other answered.
	alone int64
}

func (sh *shelf) isDeleted(number int64) bool {
	return sh != nil && (number <= sh.Through || slices.Contains(sh.Deleted, number))
}

func (sh *shelf) highest() int64 {
	if sh == nil {
		return 0
	}
	highest := slices.Max(append([]int64{sh.Through}, sh.Deleted...))
	for _, rec := range sh.Records {
		highest = max(highest, rec.Number)
	}
	return highest
}

func (sh *shelf) endsAlone() bool { return sh != nil && sh.alone != 0 && sh.alone == sh.highest() }

// clock is the time in milliseconds by the clock that the highest number came from, at the least.
func (sh *shelf) clock() int64 {
	if sh == nil || sh.raised.IsZero() {
		return 0
	}
	return sh.highest()/places + time.Since(sh.raised).Milliseconds()
}

func sortRecords(records []record) []record {
	slices.SortFunc(records, func(a, b record) int { return cmp.Or(cmp.Compare(a.Number, b.Number), cmp.Compare(a.ID, b.ID)) })
	return slices.CompactFunc(records, func(a, b record) bool { return a.ID == b.ID })
}

func last[T any](list []T, most int) []T { return list[max(0, len(list)-most):] }

// learn needs s.mu.
func (s *Store) learn(key Key, h history) {
	if len(h.Records)+len(h.Deleted) == 0 && h.Through == 0 {
		return
	}
	sh := s.shelf(key)
	before, known := sh.highest(), sh.Records
	sh.Through = max(sh.Through, h.Through)
	sh.Deleted = last(slices.Compact(slices.Sorted(slices.Values(slices.Concat(sh.Deleted, h.Deleted)))), maxDeleted)
	records := slices.DeleteFunc(slices.Concat(sh.Records, h.Records), func(rec record) bool { return sh.isDeleted(rec.Number) })
	for _, rec := range records {
		if r := s.replicas[rec.ID]; r != nil {
			r.hidden = false
		}
	}
	sh.Records = slices.Clone(last(sortRecords(records), maxRecords))
	if sh.highest() > before {
		sh.raised = time.Now()
	}
	for _, r := range s.named[key] {
		if sh.isDeleted(r.Number) {
			if r.hidden, r.deleted = false, true; r.pull != nil {
				r.pull.cancel()
			}
		}
	}
	s.sweep(key)
	if !slices.EqualFunc(known, sh.Records, func(a, b record) bool { return a.ID == b.ID }) {
		close(s.learned)
		s.learned = make(chan struct{})
	}
}

func (s *Store) shelf(key Key) *shelf {
	if s.shelves[key] == nil {
		if len(s.shelves) >= maxShelves {
			stalest, since := key, time.Now()
			for other, sh := range s.shelves {
				if sh.used.Before(since) {
					stalest, since = other, sh.used
				}
			}
			delete(s.shelves, stalest)
		}
		s.shelves[key] = &shelf{}
	}
	s.shelves[key].used = time.Now()
	return s.shelves[key]
}

package weights

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"p2pd/internal/awake"
)

const (
	// abandonedAfter ends a replica that was never committed, or whose workers never came for it.
	abandonedAfter = time.Minute
	tidyInterval   = 10 * time.Second
)

// sweep frees the versions of a name that retention no longer keeps. That waits for the clients that use them,
// and for the nodes that are fetching them, or a slow one might never finish any version. It needs s.mu.
func (s *Store) sweep(key Key) {
	newer := 0          // how many of the versions that count are newer than r
	newerWhole := false // one of those is whole
	for _, r := range slices.Clone(s.named[key]) {
		idle := awake.Since(r.used)
		wanted := false
		switch {
		case r.hidden, r.unclaimed && !r.deleted:
			wanted = idle < abandonedAfter+loadTime(r.manifest)
		case r.counts():
			// A look at a few tensors of newer versions does not cost the node its only whole one.
			isNewestWhole := r.isWhole() && !newerWhole
			wanted = (newer < s.config.Keep || isNewestWhole) && idle < s.config.Age
			newer++
			newerWhole = newerWhole || r.isWhole()
		}

		asVersion, asBase := r.pieces.Uses()
		beingFetched := !r.deleted && asVersion+asBase > 0
		inUse := r.users > 0 || beingFetched
		if !wanted && !inUse {
			s.free(r)
		}
	}
}

// counts reports whether it is one of the versions that the node keeps.
func (r *replica) counts() bool { return r.settled && !r.hidden && !r.deleted }

// makeRoom frees so many bytes, or none. It takes only from names that have more versions than the node keeps. It needs s.mu.
func (s *Store) makeRoom(bytes int64) {
	var spare []*replica
	for _, versions := range s.named {
		spare = append(spare, s.surplus(versions)...)
	}
	slices.SortStableFunc(spare, byLoss)
	for i, r := range spare {
		bytes -= r.charged
		if bytes <= 0 {
			for _, r := range spare[:i+1] {
				s.free(r)
			}
			return
		}
	}
}

// surplus may spare an old version that is in use at the cost of a newer one, though never of the newest.
func (s *Store) surplus(versions []*replica) []*replica {
	kept := slices.DeleteFunc(slices.Clone(versions), func(r *replica) bool { return !r.counts() })
	excess := len(kept) - s.config.Keep
	if excess <= 0 {
		return nil
	}
	unused := slices.DeleteFunc(kept[1:], func(r *replica) bool { return r.users > 0 })
	slices.SortFunc(unused, byLoss)
	return unused[:min(excess, len(unused))]
}

// byLoss puts first what is missed least. Of versions that are being fetched that is the newest, so that the earliest fetch always ends.
func byLoss(a, b *replica) int {
	aVersion, aBase := a.pieces.Uses()
	bVersion, bBase := b.pieces.Uses()
	age := cmp.Compare(a.Number, b.Number)
	if aVersion > 0 {
		age = -age
	}
	return cmp.Or(cmp.Compare(min(aVersion, 1), min(bVersion, 1)), cmp.Compare(min(aBase, 1), min(bBase, 1)), age)
}

// free needs s.mu.
func (s *Store) free(r *replica) {
	delete(s.replicas, r.ID)
	s.named[r.Key] = slices.DeleteFunc(s.named[r.Key], func(other *replica) bool { return other == r })
	if len(s.named[r.Key]) == 0 {
		delete(s.named, r.Key)
	}

	// The links must let go of the memory before it is unmapped.
	mappings := r.mappings
	r.mappings = nil
	s.refund(&r.allowance)
	s.outsideLock(func() {
		r.pieces.Close()
		unmap(mappings)
	})
}

func (s *Store) tidy() {
	ticker := time.NewTicker(max(min(tidyInterval, s.config.Age/4), time.Millisecond))
	defer ticker.Stop()
	for {
		select {
		case <-s.ctx.Done():
			return
		case <-ticker.C:
		}

		s.mu.Lock()
		for key := range s.named {
			s.sweep(key)
		}
		replicas := slices.Collect(maps.Values(s.replicas))
		s.mu.Unlock()

		for _, r := range replicas {
			r.pieces.Expire(awake.Now())
		}
	}
}

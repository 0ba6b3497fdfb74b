package weights

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"p2pd/internal/awake"
	"p2pd/internal/proto"
	"p2pd/internal/weights/fetch"
)

// Lost is the error for a version that was published and cannot be had.
type Lost struct {
	Version int64
	Cause   string
	// Node is the one that should have had it, or is empty.
	Node string
}

func (l *Lost) Error() string { return fmt.Sprintf("version %d is lost: %s", l.Version, l.Cause) }

var errDeleted = errors.New("it was deleted")

// open waits for the newest version that the request allows, and until this node holds every piece that it needs, unless it is to stream them.
// If ctx ends, the error says what it was waiting for, and the pieces keep coming.
func (s *Store) open(ctx context.Context, client *waiter, w proto.StoreRequest) (*View, error) {
	if w.Keys != nil && len(w.Keys) == 0 {
		return nil, proto.Errorf(proto.Invalid, "the list of keys is empty, so there is nothing to fetch")
	}
	var failed record
	var failure error
	for {
		rec, err := s.await(ctx, client.key, w)
		if err != nil {
			return nil, err
		}
		if failure != nil && rec.ID == failed.ID {
			return nil, &Lost{rec.Number, failure.Error(), proto.CulpritOf(failure).Node}
		}
		s.noteChosen(client, rec)
		v, err := s.openVersion(ctx, rec, w)
		_, final := errors.AsType[*proto.Error](err)
		if err == nil || final || ctx.Err() != nil {
			return v, err
		}
		failed, failure = rec, err // it may have made way for a newer one
	}
}

// elsewhere ends the error for a name that this cluster does not know, with where it may have been published.
func (s *Store) elsewhere() string {
	if s.config.Private {
		return "; this daemon is a job's own, and sees only what that job publishes; " + proto.JobRemedy
	}
	return cmp.Or(proto.JobHint(), "; if it was published to a PyTorch job's own daemons, only that job sees it; "+proto.JobRemedy)
}

// choose returns the newest known version that a request allows.
func (s *Store) choose(key Key, w proto.StoreRequest) (record, bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if h := s.histories[key]; h != nil {
		for _, rec := range slices.Backward(h.Records) {
			newEnough := w.Version == 0 && rec.Number > w.NewerThan
			if rec.Number == w.Version || newEnough {
				return rec, true
			}
		}
	}
	return record{}, false
}

// find returns the version with that number. It waits only for nodes that are silent, or that this one has yet to meet.
func (s *Store) find(ctx context.Context, key Key, number int64) (record, error) {
	if rec, held := s.holds(key, number); held {
		return rec, nil
	}
	var f findings
	for since := awake.Now(); ; {
		mayMeetMore := s.mayMeetMore()
		f = s.canvass(ctx, key, f.mayReturn()...)
		if i := slices.IndexFunc(f.holdings, func(h holding) bool { return h.Number == number }); i >= 0 {
			return f.holdings[i].record, nil
		}
		s.mu.Lock()
		known := s.histories[key] != nil
		deleted := s.histories[key].isDeleted(number)
		s.mu.Unlock()

		switch {
		case ctx.Err() != nil:
			return record{}, cmp.Or(f.unmet, errors.New("no node has said that it holds this version"))
		case deleted:
			return record{}, &Lost{number, errDeleted.Error(), ""}
		case f.beyondReach(number) != nil:
			return record{}, f.beyondReach(number)
		case f.unmet != nil && awake.Since(since) > max(MeetingTime, s.config.Grace):
			return record{}, f.unmet
		case f.unmet == nil && !mayMeetMore && (len(f.mayReturn()) == 0 || awake.Since(since) > s.config.Grace):
			cause := "no node holds it under this token: it was discarded for newer ones, was lost in a daemon's restart, or was never published" + f.silence()
			if !known {
				cause += s.elsewhere()
			}
			return record{}, &Lost{number, cause, f.firstSilent().Node}
		}
		sleep(ctx, retryPause)
	}
}

func (s *Store) holds(key Key, number int64) (record, bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, r := range s.named[key] {
		if r.Number == number && r.counts() {
			return r.record, true
		}
	}
	return record{}, false
}

func sleep(ctx context.Context, pause time.Duration) {
	select {
	case <-ctx.Done():
	case <-time.After(pause):
	}
}

func (s *Store) openVersion(ctx context.Context, rec record, w proto.StoreRequest) (*View, error) {
	if _, held := s.holds(rec.Key, rec.Number); !held {
		// A download makes its own reservation, but only once the manifest is here.
		release := s.reserve([]string{rec.Origin}, rec.ID, 0)
		defer release()
	}
	r, err := s.obtain(ctx, rec)
	if err != nil {
		return nil, err
	}
	v, err := s.view(r, w)
	if err != nil {
		s.leave(r)
		return nil, err
	}
	if w.Stream {
		return v, nil
	}
	if err := s.complete(ctx, r, piecesOf(v.tensors)); err != nil {
		v.Release()
		return nil, err
	}
	return v, nil
}

// obtain returns the replica of a version, with one more user. If there is none, it gets the manifest from whichever node has it.
func (s *Store) obtain(ctx context.Context, rec record) (*replica, error) {
	for {
		s.mu.Lock()
		r := s.replicas[rec.ID]
		if r != nil {
			r.users++
			r.unclaimed = false
			r.used = awake.Now()
		}
		s.mu.Unlock()
		if r != nil {
			return r, nil
		}
		_, err := detached(ctx, s, fmt.Sprint("load ", rec.ID), func() (any, error) {
			return nil, s.loadManifest(rec)
		})
		if err != nil && ctx.Err() != nil {
			late := fmt.Errorf("the list of the tensors of version %d has not arrived from node %q", rec.Number, rec.Origin)
			return nil, proto.Blame(proto.AtNode(rec.Origin), late)
		} else if err != nil {
			return nil, err
		}
	}
}

func (s *Store) loadFromAny(rec record, holders []holding) (progress bool, err error) {
	err = fetch.ErrNowhere
	for _, h := range holders {
		var r *replica
		r, err = s.load(s.ctx, rec, h.Node, false)
		if err == nil {
			s.mu.Lock()
			defer s.mu.Unlock()
			r.users-- // the waiting workers take it from here
			r.unclaimed = r.users == 0 && !r.settled
			return true, nil
		}

		refusal, answered := errors.AsType[*proto.Error](err)
		switch {
		case answered && refusal.Code == proto.Limit:
			return false, err
		case answered:
			err = fetch.ErrNowhere
		default:
			err = fetch.SourceError(h.Node, err)
		}
	}
	return false, err
}

// complete waits until the replica holds the pieces. A node runs one download of a version at a time, for all its workers.
func (s *Store) complete(ctx context.Context, r *replica, pieces []int) error {
	var current *download
	for {
		var err error
		current, err = s.nextDownload(r, pieces, current)
		if current == nil {
			return err
		}

		select {
		case <-current.done:
		case <-ctx.Done():
			return current.unfinished()
		}
	}
}

// nextDownload returns the download to wait for, given the one that has just ended. It returns nil when there is no more to wait for.
func (s *Store) nextDownload(r *replica, pieces []int, ended *download) (*download, error) {
	s.mu.Lock()
	defer s.mu.Unlock()

	missing := slices.DeleteFunc(slices.Clone(pieces), r.pieces.Has)
	hasFailed := ended != nil && ended.replica == r && ended.err != nil
	switch {
	case r.deleted:
		return nil, errDeleted
	case len(missing) == 0:
		r.settled = true
		r.used = awake.Now()
		s.sweep(r.Key)
		return nil, nil
	case hasFailed && slices.ContainsFunc(missing, ended.wants):
		return nil, ended.err
	case r.download != nil:
		return r.download, nil
	}

	err := s.startDownload(r, missing)
	if err == nil {
		return r.download, nil
	}
	// If there is no room, an older version goes when another download of the name ends.
	for _, other := range s.named[r.Key] {
		if other.download != nil {
			return other.download, nil
		}
	}
	return nil, err
}

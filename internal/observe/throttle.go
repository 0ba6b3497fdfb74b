package observe

// However many clients ask for the status, and however often, the other nodes are asked at a bounded rate.

import (
	"context"
	"time"
)

// A node asks for so many summaries a second, after a first burst. So a small cluster is asked anew for every status
// that a person could type, and one of 1,000 nodes at most every 10 seconds.
const summariesPerSecond, summariesAtOnce = 100, 200

// throttle shares one view of the cluster among the requests that overlap it, and among those that come too fast.
type throttle struct {
	now func() time.Time
	// turn is a lock that a request can give up waiting for. It guards the rest.
	turn chan struct{}

	last   *clusterView
	lastAt time.Time // when it was finished
	// paidAt is when the questions so far would have ended, had they been asked at the steady rate.
	paidAt time.Time
}

func newThrottle(now func() time.Time) *throttle {
	return &throttle{now: now, turn: make(chan struct{}, 1)}
}

// view returns a new view from survey, or else the last one and its age.
func (t *throttle) view(ctx context.Context, survey func(context.Context) *clusterView) (*clusterView, time.Duration, error) {
	const each = time.Second / summariesPerSecond
	came := t.now()
	select {
	case t.turn <- struct{}{}:
		defer func() { <-t.turn }()
	case <-ctx.Done():
		return nil, 0, ctx.Err()
	}

	now := t.now()
	overlaps := t.lastAt.After(came)
	isTooSoon := t.paidAt.Sub(now) > summariesAtOnce*each
	if t.last != nil && (overlaps || isTooSoon) {
		return t.last, now.Sub(t.lastAt), nil
	}

	view := survey(ctx)
	asked := view.status.Answered + len(view.status.Silent)
	if t.paidAt.Before(now) {
		t.paidAt = now
	}
	t.paidAt = t.paidAt.Add(time.Duration(asked) * each)

	// A survey that was cut short takes nodes for silent that are not.
	if ctx.Err() != nil {
		return nil, 0, ctx.Err()
	}
	t.last, t.lastAt = view, t.now()
	return view, 0, nil
}

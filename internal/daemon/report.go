package daemon

// This is what a node says of its own ranks, for the diagnosis that another, or it itself, is making.

import (
	"iter"
	"time"

	"p2pd/internal/observe/diagnose"
	"p2pd/internal/proto"
	"p2pd/internal/trace"
)

// groupID picks the group with that Epoch, or without one, all that have the Name.
type groupID struct {
	Name  string `json:",omitempty"`
	Epoch uint64 `json:",omitempty"`
}

// members needs d.mu, as does all of this file.
func (d *Daemon) members(g groupID) iter.Seq[*member] {
	return func(yield func(*member) bool) {
		for s := range d.sessions {
			for _, m := range s.members {
				if (g.Epoch != 0 && g.Epoch == m.place().Epoch || g.Epoch == 0 && g.Name == m.claim.Group) && !yield(m) {
					return
				}
			}
		}
	}
}

func (d *Daemon) roster(g groupID) []string {
	for m := range d.members(g) {
		if m.formed {
			return m.result.Nodes
		}
	}
	return nil
}

func (d *Daemon) reportRanks(g groupID) (reports []diagnose.Report) {
	for m := range d.members(g) {
		reports = append(reports, m.report(d.tracker.Now()))
	}
	return reports
}

func (m *member) place() diagnose.Place {
	place := diagnose.Place{Group: m.claim.Group, Rank: m.claim.Rank, Node: m.session.daemon.config.Name}
	if m.formed {
		place.Epoch = m.result.Epoch
	}
	return place
}

// justExpired returns an operation whose timeout may be the cause of those that follow it on other ranks.
func (m *member) justExpired(now time.Duration) (trace.Op, bool) {
	op, expired := m.stream.Expired()
	return op, expired && op.Ended-op.Submitted >= minExplained && now-op.Ended < 2*explainTimeout
}

// waited returns the age of the oldest operation, or of the claim while the group forms.
func (m *member) waited() time.Duration {
	if !m.formed {
		return time.Since(m.claim.At)
	}
	return m.stream.Age()
}

func (m *member) report(now time.Duration) diagnose.Report {
	s := m.session
	r := diagnose.Report{Place: m.place(), Size: m.claim.Size}
	if !m.formed {
		return r
	}
	r.Last, r.Called = m.last(now), m.part.Called()
	r.Pending, r.Queued = m.stream.Counts()
	if since := time.Duration(s.owesSince.Load()); since != 0 {
		r.Unanswered = now - since
	}
	if op, expired := m.justExpired(now); expired {
		r.Waits = append(r.Waits, waitOf(op.Record))
	}
	for _, op := range m.stream.Oldest(diagnose.MaxWaits) {
		if len(r.Waits) == diagnose.MaxWaits || now-op.Submitted < diagnose.MinWait {
			break
		}
		r.Waits = append(r.Waits, waitOf(op))
	}
	longest := diagnose.MinWait
	for _, other := range s.members {
		waited := other.waited()
		if other.formed {
			if op, expired := other.justExpired(now); expired {
				waited = max(waited, now-op.Submitted)
			}
		}
		if other != m && waited > longest {
			longest, r.Elsewhere = waited, new(other.place())
		}
	}
	return r
}

func waitOf(r trace.Record) diagnose.Wait {
	if r.Operation.Collective() {
		return diagnose.Wait{Collective: r.Seq}
	}
	return diagnose.Wait{Peer: r.Peer, Met: r.Flags&trace.Met != 0}
}

func (m *member) last(now time.Duration) *proto.OperationStatus {
	r, found := m.stream.Last()
	if !found {
		return nil
	}
	last := &proto.OperationStatus{Operation: r.Operation.String(), Number: r.Seq, Peer: r.Peer, State: "queued", AgeSeconds: (now - r.Submitted).Seconds()}
	if r.Operation.Collective() {
		last.Peer = -1
	}
	if r.Ended != 0 {
		last.State, last.AgeSeconds = r.Code.String(), (now - r.Ended).Seconds()
	} else if r.Flags&trace.Started != 0 {
		last.State = "running"
	}
	return last
}

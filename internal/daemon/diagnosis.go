package daemon

// A diagnosis asks the nodes of a group what their ranks are waiting for. Status shows it, and timeouts carry it.

import (
	"context"
	"maps"
	"slices"
	"time"

	"p2pd/internal/observe/diagnose"
	"p2pd/internal/proto"
)

const (
	// maxGroupsFollowed bounds a chain of waits that leads from one group into another.
	maxGroupsFollowed = 4
	// A timeout is reported late by at most what it takes to ask the nodes: as long again as the wait was, within these bounds.
	// A shorter wait is taken for polling, and asks nobody.
	minExplained, maxExplaining = 100 * time.Millisecond, time.Second
	// explainTimeout, with verdictTimeout, is within the 5 seconds that a client waits for its cancellation.
	explainTimeout = 2 * time.Second
	// maxSurveyed is the largest group that rendezvous allows.
	maxSurveyed = 1 << 14
	// statusPatience keeps `p2pd status` quick when a node is down.
	statusPatience = 2 * time.Second
)

// survey asks the given nodes, which may be repeated.
func (d *Daemon) survey(ctx context.Context, patience time.Duration, g groupID, nodes []string) diagnose.Survey {
	nodes = slices.Compact(slices.Sorted(slices.Values(nodes)))
	reports, errs := make([][]diagnose.Report, len(nodes)), make([]error, len(nodes))
	inParallel(len(nodes), maxAskedAtOnce, func(i int) { _, errs[i] = d.ask(ctx, patience, nodes[i], topicRanks, g, &reports[i]) })
	s := diagnose.Survey{Reports: slices.Concat(reports...), Silent: map[string]string{}}
	s.Reports = slices.DeleteFunc(s.Reports, func(r diagnose.Report) bool { return r.Size < 1 || r.Size > maxSurveyed })
	for i, err := range errs {
		if err != nil {
			s.Silent[nodes[i]] = err.Error()
		}
	}
	return s
}

// examine surveys a group that has formed, of which the given node holds a rank. It returns nil if the group has gone.
func (d *Daemon) examine(ctx context.Context, patience time.Duration, epoch uint64, holder string) *diagnose.Group {
	var roster []string
	if _, err := d.ask(ctx, patience, holder, topicRoster, groupID{Epoch: epoch}, &roster); err != nil {
		return nil
	}
	s := d.survey(ctx, patience, groupID{Epoch: epoch}, roster)
	if s.Nodes = roster; len(s.Reports) == 0 {
		return nil
	}
	return diagnose.New(s)
}

// follow traces the waits of a rank, or of anyone, through whatever groups they lead into.
func (d *Daemon) follow(ctx context.Context, patience time.Duration, g *diagnose.Group, epoch uint64, from int) proto.Diagnosis {
	diagnosis, next := g.Trace(from)
	seen := map[uint64]bool{epoch: true}
	for next != nil && next.Epoch != 0 && len(seen) < maxGroupsFollowed {
		if seen[next.Epoch] {
			diagnosis.Cause += ": the ranks seem to call their groups in different orders"
			break
		}
		seen[next.Epoch] = true
		if g = d.examine(ctx, patience, next.Epoch, next.Node); g == nil {
			break
		}
		var further proto.Diagnosis
		if further, next = g.Trace(next.Rank); further.Cause != "" {
			diagnosis.Cause += "; there, " + further.Cause
		}
	}
	return diagnosis
}

// diagnoseNamed finds the groups of a name, on whatever nodes they are.
func (d *Daemon) diagnoseNamed(ctx context.Context, name string) (all []proto.Diagnosis, silent map[string]string) {
	holders := map[uint64]string{}
	var found diagnose.Survey
	d.mu.Lock()
	found.Reports = d.reportRanks(groupID{Name: name})
	d.unlock()
	if len(found.Reports) == 0 || slices.ContainsFunc(found.Reports, func(r diagnose.Report) bool { return r.Epoch == 0 }) {
		live, _ := d.cluster.Members()
		var names []string
		for _, m := range live {
			names = append(names, m.Name)
		}
		found = d.survey(ctx, statusPatience, groupID{Name: name}, names)
	}
	var forming diagnose.Survey
	for _, r := range found.Reports {
		if r.Epoch == 0 {
			forming.Reports = append(forming.Reports, r)
		} else {
			holders[r.Epoch] = r.Node
		}
	}
	for _, epoch := range slices.Sorted(maps.Keys(holders)) {
		if g := d.examine(ctx, statusPatience, epoch, holders[epoch]); g != nil {
			all = append(all, d.follow(ctx, statusPatience, g, epoch, diagnose.Anyone))
		}
	}
	if len(forming.Reports) > 0 {
		diagnosis, _ := diagnose.New(forming).Trace(diagnose.Anyone)
		all = append(all, diagnosis)
	}
	return all, found.Silent
}

// explainLater holds back the news of a timeout until it can say why, if that is worth the while. It needs d.mu.
// The operation has ended and let go of its memory already. Those that time out meanwhile share the one diagnosis.
func (s *session) explainLater(f proto.Done) bool {
	d := s.daemon
	for _, m := range s.members {
		if !m.formed {
			continue
		}
		op, expired := m.stream.Expired()
		if !expired || op.ID != f.Op || op.Ended-op.Submitted < minExplained {
			continue
		}
		if s.unexplained[f.Op], m.expired = true, append(m.expired, f); len(m.expired) > 1 {
			return true
		}
		place, patience, cause := m.place(), min(op.Ended-op.Submitted, maxExplaining), ""
		d.offload(func() {
			ctx, cancel := context.WithTimeout(s.ctx, explainTimeout)
			defer cancel()
			if g := d.examine(ctx, patience, place.Epoch, d.config.Name); g != nil {
				cause = d.follow(ctx, patience, g, place.Epoch, place.Rank).Cause
			}
		}, func() { m.explain(cause) })
		return true
	}
	return false
}

func (m *member) explain(cause string) {
	s := m.session
	for _, f := range m.expired {
		if delete(s.unexplained, f.Op); cause != "" {
			f.Text += ". In the group, " + cause
		}
		if s.ctx.Err() == nil {
			queue(s, f)
		}
	}
	m.expired = nil
}

package observe

// A diagnosis asks the nodes of a group what their ranks are waiting for. Status shows it, and timeouts carry it.

import (
	"context"
	"maps"
	"slices"
	"time"

	"p2pd/internal/observe/diagnose"
	"p2pd/internal/peer"
	"p2pd/internal/proto"
)

const (
	// maxGroupsFollowed bounds a chain of waits that leads from one group into another.
	maxGroupsFollowed = 4
	// maxGroupSize is the largest group that rendezvous allows.
	maxGroupSize = 1 << 14
	// statusTimeout keeps `p2pd status` quick when a node is down.
	statusTimeout = 2 * time.Second
)

// diagnoseNamed finds the groups of a name, on whatever nodes they are. It also returns the nodes that it could not search.
func (o *Observer) diagnoseNamed(ctx context.Context, name string) (all []proto.Diagnosis, silent map[string]string) {
	// A rank here leads to the rest of its group, once that has formed. Otherwise they could be anywhere.
	found := diagnose.Survey{Reports: o.reportRanks(selector{Name: name})}
	isForming := func(r diagnose.Report) bool { return r.Epoch == 0 }
	if len(found.Reports) == 0 || slices.ContainsFunc(found.Reports, isForming) {
		found = o.survey(ctx, statusTimeout, selector{Name: name}, o.liveNodes())
	}

	var forming diagnose.Survey
	holders := map[uint64]string{} // a node of each epoch
	for _, r := range found.Reports {
		if isForming(r) {
			forming.Reports = append(forming.Reports, r)
		} else {
			holders[r.Epoch] = r.Node
		}
	}

	for _, epoch := range slices.Sorted(maps.Keys(holders)) {
		diagnosis, exists := o.followWaits(ctx, statusTimeout, diagnose.Place{Epoch: epoch, Node: holders[epoch], Rank: diagnose.Anyone})
		if exists {
			all = append(all, diagnosis)
		}
	}
	if len(forming.Reports) > 0 {
		diagnosis, _ := diagnose.New(forming).Trace(diagnose.Anyone)
		all = append(all, diagnosis)
	}
	return all, found.Silent
}

func (o *Observer) liveNodes() (names []string) {
	live, _ := o.subject.Cluster.Members()
	for _, m := range live {
		names = append(names, m.Name)
	}
	return names
}

// followWaits traces the waits of a rank, or of anyone, through whatever groups they lead into.
// The timeout is for each question. It reports false if the first group has gone.
func (o *Observer) followWaits(ctx context.Context, timeout time.Duration, from diagnose.Place) (proto.Diagnosis, bool) {
	group := o.surveyGroup(ctx, timeout, from)
	if group == nil {
		return proto.Diagnosis{}, false
	}
	diagnosis, next := group.Trace(from.Rank)

	seen := map[uint64]bool{from.Epoch: true}
	// A rank that waits for bytes goes on when those arrive, so the order of the calls is then not to blame.
	inTransit := group.AnyInTransit()
	for next != nil && next.Epoch != 0 && len(seen) < maxGroupsFollowed {
		if seen[next.Epoch] {
			if !inTransit {
				diagnosis.Cause += ": the ranks seem to call their groups in different orders"
			}
			break
		}
		seen[next.Epoch] = true

		group = o.surveyGroup(ctx, timeout, *next)
		if group == nil {
			break
		}
		inTransit = inTransit || group.AnyInTransit()
		var further proto.Diagnosis
		further, next = group.Trace(next.Rank)
		if further.Cause != "" {
			diagnosis.Cause += "; there, " + further.Cause
		}
	}
	return diagnosis, true
}

// surveyGroup asks all the nodes of the group that a rank is in. It returns nil if the group has gone.
func (o *Observer) surveyGroup(ctx context.Context, timeout time.Duration, rank diagnose.Place) *diagnose.Group {
	roster, err := rosterTopic.Within(timeout).Ask(ctx, o.peers, rank.Node, rank.Epoch)
	if err != nil {
		return nil
	}

	survey := o.survey(ctx, timeout, selector{Epoch: rank.Epoch}, roster)
	if len(survey.Reports) == 0 {
		return nil
	}
	survey.Nodes = roster
	return diagnose.New(survey)
}

func (o *Observer) survey(ctx context.Context, timeout time.Duration, group selector, nodes []string) diagnose.Survey {
	answers, failures := ranksTopic.Within(timeout).AskAll(ctx, o.peers, nodes, group)

	survey := diagnose.Survey{Silent: map[string]string{}}
	for node, err := range failures {
		survey.Silent[node] = peer.Cause(err).Error()
	}
	for _, node := range slices.Sorted(maps.Keys(answers)) {
		survey.Reports = append(survey.Reports, answers[node]...)
	}

	// Memory is allocated by a report's size, so an impossible one is ignored.
	survey.Reports = slices.DeleteFunc(survey.Reports, func(r diagnose.Report) bool { return r.Size < 1 || r.Size > maxGroupSize })
	return survey
}

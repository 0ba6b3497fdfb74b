package observe

// A diagnosis asks the nodes of a group what their ranks are waiting for. Status shows it, and timeouts carry it.

import (
	"context"
	"maps"
	"slices"
	"time"

	"p2pd/internal/awake"
	"p2pd/internal/observe/diagnose"
	"p2pd/internal/peer"
	"p2pd/internal/proto"
)

const (
	// statusTimeout is for each question. It keeps `p2pd status` quick when a node is down.
	statusTimeout = 2 * time.Second
	// After followFor, a chain of waits is followed into no further group.
	followFor = 3 * time.Second
)

// tracer follows the waits of several groups at once. Each round puts two questions to a node, however many groups it has,
// and a node that has been silent once is not waited for again. One goroutine uses it.
type tracer struct {
	peers   *peer.Exchange
	timeout time.Duration // for each question
	groups  diagnose.Groups
	silent  map[string]string // why, by node
}

func (o *Observer) newTracer(timeout time.Duration) *tracer {
	return &tracer{peers: o.peers, timeout: timeout, groups: diagnose.Groups{}, silent: map[string]string{}}
}

// diagnose returns a chain for each of the groups that still exists.
func (t *tracer) diagnose(ctx context.Context, groups []*diagnose.Summary) map[*diagnose.Summary]*diagnose.Chain {
	chains := map[*diagnose.Summary]*diagnose.Chain{}
	var formed []*diagnose.Summary
	var starts []diagnose.Place
	for _, group := range groups {
		if group.Formed() {
			formed = append(formed, group)
			starts = append(starts, group.Start())
		} else {
			chains[group] = group.Lacking()
		}
	}

	for i, chain := range t.follow(ctx, starts) {
		if chain != nil {
			chains[formed[i]] = chain
		}
	}
	return chains
}

// follow traces the waits from each start, through whatever groups they lead into. A chain is nil if its first group has gone.
func (t *tracer) follow(ctx context.Context, starts []diagnose.Place) []*diagnose.Chain {
	began := awake.Now()
	chains := make([]*diagnose.Chain, len(starts))
	for {
		unknown := map[uint64]string{} // a node of each epoch
		for i, start := range starts {
			var next *diagnose.Place
			chains[i], next = t.groups.Follow(start)
			if next != nil {
				unknown[next.Epoch] = next.Node
			}
		}
		if len(unknown) == 0 || ctx.Err() != nil || awake.Since(began) > followFor {
			return chains
		}
		t.learn(ctx, unknown)
	}
}

// learn asks one node of each group where its ranks are, and then those nodes what the ranks are doing.
func (t *tracer) learn(ctx context.Context, nodeOf map[uint64]string) {
	epochsAt := map[string][]uint64{}
	for epoch, node := range nodeOf {
		epochsAt[node] = append(epochsAt[node], epoch)
	}
	rosters := map[uint64][]string{}
	for _, answer := range askEach(ctx, t, rosterTopic, epochsAt) {
		maps.Copy(rosters, answer)
	}

	clear(epochsAt)
	for epoch, roster := range rosters {
		for _, node := range slices.Compact(slices.Sorted(slices.Values(roster))) {
			epochsAt[node] = append(epochsAt[node], epoch)
		}
	}
	reports := map[uint64][]diagnose.Report{}
	for _, answer := range askEach(ctx, t, ranksTopic, epochsAt) {
		for _, r := range answer {
			// Memory is allocated by a report's size, so an impossible one is ignored.
			if r.Size >= 1 && r.Size <= diagnose.MaxGroupSize {
				reports[r.Epoch] = append(reports[r.Epoch], r)
			}
		}
	}

	for epoch := range nodeOf {
		t.groups[epoch] = nil
		if len(reports[epoch]) > 0 {
			t.groups[epoch] = diagnose.New(diagnose.Survey{Nodes: rosters[epoch], Reports: reports[epoch], Silent: t.silent})
		}
	}
}

// askEach puts to each node its own question, unless the node has been silent. It notes those that are.
func askEach[Q, A any](ctx context.Context, t *tracer, topic peer.Topic[Q, A], questions map[string]Q) map[string]A {
	nodes := slices.DeleteFunc(slices.Collect(maps.Keys(questions)), func(node string) bool { return t.silent[node] != "" })
	answers, failures := peer.Each(nodes, func(node string) (A, error) {
		return topic.Within(t.timeout).Ask(ctx, t.peers, node, questions[node])
	})
	for node, err := range failures {
		t.silent[node] = proto.Clip(peer.Cause(err).Error())
	}
	return answers
}

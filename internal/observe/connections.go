package observe

// This is NCCL's connections as status shows them, and as a node reports them to one that is following their waits.

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"

	"github.com/dustin/go-humanize/english"

	"p2pd/internal/observe/connection"
	"p2pd/internal/observe/diagnose"
	"p2pd/internal/peer"
	"p2pd/internal/proto"
	"p2pd/internal/stream"
)

const (
	// maxListedConnections and maxTrouble keep a status within one answer.
	maxListedConnections = 2048
	maxTrouble           = 256
	// followTimeout is for a whole chain of waits, each of whose steps may lead to another node.
	followTimeout = 2 * statusTimeout
)

var processesTopic = peer.Topic[struct{}, []diagnose.ProcessReport]{Name: "waits.connections", Timeout: statusTimeout, FailFast: true, Idempotent: true}

func (o *Observer) answerProcesses(context.Context, string, struct{}) ([]diagnose.ProcessReport, error) {
	return reportProcesses(o.longestWaitsFirst(), o.subject.Links.Obstacles()), nil
}

// longestWaitsFirst returns the node's ends. Of those that do not wait, the ones with a queue come first.
func (o *Observer) longestWaitsFirst() []connection.End {
	ends := o.Connections.Ends()
	slices.SortStableFunc(ends, func(a, b connection.End) int {
		return cmp.Or(cmp.Compare(max(b.Waiting, b.Unpolled), max(a.Waiting, a.Unpolled)), cmp.Compare(b.Backlog, a.Backlog))
	})
	return ends
}

func isWaiting(end connection.End) bool { return end.Waiting >= diagnose.MinWait }

// reportProcesses needs the longest waits first.
func reportProcesses(ends []connection.End, obstacles map[string]error) (reports []diagnose.ProcessReport) {
	places := map[uint64]int{} // in reports, by client
	for _, end := range ends {
		place, seen := places[end.Client]
		if !seen {
			place = len(reports)
			places[end.Client] = place
			reports = append(reports, diagnose.ProcessReport{Process: proto.Process(end.Self)})
		}

		r := &reports[place]
		wait := waitAt(end, obstacles)
		r.Ends = append(r.Ends, wait.End)
		r.Unpolled = max(r.Unpolled, end.Unpolled)
		if !end.Sends {
			r.Unread += end.Backlog
		}

		// Two processes have a connection for each channel, and one of them tells enough.
		isAlike := func(w diagnose.ConnectionWait) bool { return w.Peer == wait.Peer && w.Sends == wait.Sends }
		if isWaiting(end) && len(r.Waits) < diagnose.MaxWaits && !slices.ContainsFunc(r.Waits, isAlike) {
			r.Waits = append(r.Waits, wait)
		}
	}
	return reports
}

func waitAt(end connection.End, obstacles map[string]error) diagnose.ConnectionWait {
	if obstacle := obstacles[end.Peer.Node]; obstacle != nil && end.Trouble == "" {
		end.Trouble = fmt.Sprintf("on the way to node %q, %v", end.Peer.Node, obstacle)
	}
	return diagnose.ConnectionWait{
		End:  diagnose.End{Name: end.Name, Sends: end.Sends, Connected: end.State == stream.Connected, Bytes: end.Bytes},
		Peer: proto.Process(end.Peer), Trouble: troubleOf(end), For: end.Waiting,
	}
}

func troubleOf(end connection.End) string { return clipTrouble(end.Trouble) }

func clipTrouble(text string) string { return text[:min(len(text), maxTrouble)] }

// surveyConnections starts from this node's own ends.
func (o *Observer) surveyConnections(ends []connection.End, obstacles map[string]error) *diagnose.Connections {
	survey := diagnose.NewConnections()
	survey.Add(o.name, reportProcesses(ends, obstacles))
	return survey
}

// askAwaited asks the nodes that are waited for, and then those that they wait for, until none is left or the time is up.
func (o *Observer) askAwaited(ctx context.Context, survey *diagnose.Connections) {
	ctx, cancel := context.WithTimeout(ctx, followTimeout)
	defer cancel()
	for nodes := survey.Unasked(); len(nodes) > 0 && ctx.Err() == nil; nodes = survey.Unasked() {
		answers, failures := processesTopic.AskAll(ctx, o.peers, nodes, struct{}{})
		for node, processes := range answers {
			survey.Add(node, processes)
		}
		for node, err := range failures {
			if ctx.Err() == nil {
				survey.AddSilent(node, peer.Cause(err).Error())
			}
		}
	}
}

// addConnections needs the longest waits first.
func (o *Observer) addConnections(status *proto.StatusResult, ends []connection.End, survey *diagnose.Connections) {
	status.Holdups = survey.Holdups(o.name)
	status.Problems = append(status.Problems, reconnections(ends)...)

	listed := ends[:min(len(ends), maxListedConnections)]
	status.UnlistedConnections = len(ends) - len(listed)
	slices.SortFunc(listed, func(a, b connection.End) int { return cmp.Compare(a.Number, b.Number) })
	for _, end := range listed {
		described := o.describeConnection(end)
		if isWaiting(end) {
			described.WaitsFor = survey.WaitsFor(waitAt(end, nil))
		}
		status.Connections = append(status.Connections, described)
	}
}

func (o *Observer) describeConnection(end connection.End) proto.ConnectionStatus {
	return proto.ConnectionStatus{
		Name: proto.ConnectionName(end.Name), Direction: proto.Direction(end.Sends),
		Process: proto.Process{Node: o.name, Rank: end.Self.Rank, Label: end.Self.Label}, Peer: proto.Process(end.Peer),
		State: string(end.State), Trouble: troubleOf(end),
		Bytes: end.Counts.Bytes, Requests: end.Counts.Requests,
		QueuedBytes: end.Backlog, QueuedRequests: end.Pending, RingBytes: end.RingSize,
		WaitingSeconds: end.Waiting.Seconds(), WaitedSeconds: end.Counts.Waited.Seconds(), UnpolledSeconds: end.Unpolled.Seconds(),
	}
}

// reconnections has a problem for each node whose return some connections await.
func reconnections(ends []connection.End) (problems []string) {
	byNode := map[string][]connection.End{}
	for _, end := range ends {
		if end.State == stream.Reconnecting {
			byNode[end.Peer.Node] = append(byNode[end.Peer.Node], end)
		}
	}
	for _, node := range slices.Sorted(maps.Keys(byNode)) {
		count := english.Plural(len(byNode[node]), "connection", "")
		problems = append(problems, fmt.Sprintf("node %q is awaited by %s: %s", node, count, troubleOf(byNode[node][0])))
	}
	return problems
}

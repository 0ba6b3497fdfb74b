package observe

// This is what a node says of its own ranks, for the diagnosis that another node, or it itself, is making.

import (
	"context"
	"slices"
	"time"

	"p2pd/internal/observe/diagnose"
	"p2pd/internal/peer"
	"p2pd/internal/proto"
	"p2pd/internal/trace"
)

// Both questions name groups by their epochs. A roster is each rank's node.
var (
	rosterTopic = peer.Topic[[]uint64, map[uint64][]string]{Name: "waits.roster"}
	ranksTopic  = peer.Topic[[]uint64, []diagnose.Report]{Name: "waits.ranks"}
)

func (o *Observer) answerRoster(_ context.Context, _ string, epochs []uint64) (map[uint64][]string, error) {
	rosters := map[uint64][]string{}
	for _, r := range o.subject.Node.Ranks() {
		if r.formed() && slices.Contains(epochs, r.Epoch) {
			rosters[r.Epoch] = r.Nodes
		}
	}
	return rosters, nil
}

func (o *Observer) answerRanks(_ context.Context, _ string, epochs []uint64) (reports []diagnose.Report, _ error) {
	ranks := o.subject.Node.Ranks()
	byClient := map[uint64][]*Rank{}
	for i, r := range ranks {
		byClient[r.Client] = append(byClient[r.Client], &ranks[i])
	}

	obstacles := o.subject.Links.Obstacles()
	for i, r := range ranks {
		if r.formed() && slices.Contains(epochs, r.Epoch) {
			report := o.report(&ranks[i], byClient[r.Client])
			report.Obstacles = obstaclesAmong(r.Nodes, obstacles)
			reports = append(reports, report)
		}
	}
	return reports, nil
}

// obstaclesAmong describes the first few that concern the given nodes.
func obstaclesAmong(nodes []string, obstacles map[string]error) map[string]string {
	described := map[string]string{}
	for _, node := range nodes {
		if obstacles[node] != nil && len(described) < diagnose.MaxWaits {
			described[node] = proto.Clip(obstacles[node].Error())
		}
	}
	return described
}

// report describes one of the ranks that a client holds, which has formed.
func (o *Observer) report(r *Rank, held []*Rank) diagnose.Report {
	report := diagnose.Report{Place: o.placeOf(r), Size: r.Size, PID: r.PID, Roles: r.Label.Roles}
	now := o.Tracker.Now()
	report.Pending, report.Queued = r.Stream.Counts()
	if r.Label.Standby && r.longestWait() == 0 {
		report.Pending, report.Queued = 0, 0
	}
	report.Last = lastOperation(r.Stream, now)
	report.Called = r.Collectives
	report.Waits = r.waits(now)
	report.Matched = r.Stream.AnyMet()
	if r.OwesSince != 0 {
		report.Unanswered = now - r.OwesSince
	}

	longest := diagnose.MinWait
	for _, other := range held {
		waited := other.longestWait()
		if op, expired := other.justExpired(now); expired {
			waited = max(waited, now-op.Submitted)
		}
		if other != r && waited > longest {
			longest = waited
			report.Elsewhere = new(o.placeOf(other))
		}
	}
	return report
}

func (o *Observer) placeOf(r *Rank) diagnose.Place {
	return diagnose.Place{Group: r.Group, Epoch: r.Epoch, Rank: r.Rank, Node: o.name, Description: r.Label.Description}
}

// longestWait returns the age of the oldest operation, or of the claim while the group forms.
func (r Rank) longestWait() time.Duration {
	if !r.formed() {
		return time.Since(r.Claimed)
	}
	if !r.Label.Standby {
		return r.Stream.Age()
	}
	return r.Stream.AgeOf(r.needs)
}

// needs tells the operations that a rank waits for from the receives that it has only posted ahead.
func (r Rank) needs(op *trace.Record) bool {
	return !r.Label.Standby || op.Operation != trace.Recv || op.Flags&trace.Met != 0
}

// justExpired returns an operation whose timeout may be the cause of those that follow it on other ranks.
func (r Rank) justExpired(now time.Duration) (trace.Record, bool) {
	if !r.formed() {
		return trace.Record{}, false
	}
	op, expired := r.Stream.Expired()
	recent := now-op.Ended < 2*explainTimeout
	return op.Record, expired && recent && worthExplaining(op.Record) && r.needs(&op.Record)
}

func (r Rank) waits(now time.Duration) (waits []diagnose.Wait) {
	if op, expired := r.justExpired(now); expired {
		waits = append(waits, waitOf(op))
	}
	for _, op := range r.Stream.Oldest(diagnose.MaxWaits - len(waits)) {
		if now-op.Submitted >= diagnose.MinWait && r.needs(&op) {
			waits = append(waits, waitOf(op))
		}
	}
	return waits
}

func waitOf(op trace.Record) diagnose.Wait {
	if op.Operation.Collective() {
		return diagnose.Wait{Collective: op.Seq}
	}
	return diagnose.Wait{Peer: op.Peer, Tag: op.Tag, Sends: op.Operation == trace.Send, Met: op.Flags&trace.Met != 0}
}

func lastOperation(stream *trace.Stream, now time.Duration) *proto.OperationStatus {
	op, found := stream.Last()
	if !found {
		return nil
	}

	last := &proto.OperationStatus{Operation: op.Operation.String(), Number: op.Seq, Peer: op.Peer}
	if op.Operation.Collective() {
		last.Peer = -1
	}

	since := op.Submitted
	switch {
	case op.Ended != 0:
		last.State = op.Code.String()
		since = op.Ended
	case op.Flags&trace.Started != 0:
		last.State = "running"
	default:
		last.State = "queued"
	}
	last.AgeSeconds = max(0, now-since).Seconds() // The operation may be newer than now.
	return last
}

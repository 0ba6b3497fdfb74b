package observe

import (
	"p2pd/internal/observe/recording"
	"p2pd/internal/proto"
	"p2pd/internal/schedule"
	"p2pd/internal/trace"
	"p2pd/internal/version"
	"p2pd/metrics"
)

func newCollector(snapshot func() metrics.Snapshot) *metrics.Collector {
	operations := []string{"join", "publish", "fetch", trace.Send.String(), trace.Recv.String()}
	for kind := schedule.Barrier; kind.Valid(); kind++ {
		operations = append(operations, kind.String())
	}

	var causes []string
	for code := proto.Cancelled; code <= proto.Failed; code++ {
		causes = append(causes, code.String())
	}
	return metrics.New(version.String(), operations, causes, snapshot)
}

// Count notes the end of a "join", a "publish" or a "fetch". The tracker does so for the operations of streams.
func (o *Observer) Count(operation string, code proto.Code, bytes int64) {
	if code == proto.OK {
		o.collector.Succeeded(operation, bytes)
	} else {
		o.collector.Failed(operation, code.String())
	}
}

func (o *Observer) operationEnded(op *trace.Record) {
	operation := op.Operation.String()
	o.Count(operation, op.Code, op.Bytes)
	if op.Code == proto.OK {
		o.collector.Took(operation, op.Started-op.Submitted, op.Ended-op.Submitted)
	}
}

// snapshot samples the node for one scrape.
func (o *Observer) snapshot() metrics.Snapshot {
	subject := o.subject
	live, lost := subject.Cluster.Members()
	savings := subject.Links.Savings()
	usage := subject.Node.Usage()
	store := subject.Store.Status()

	s := metrics.Snapshot{
		Members:     len(live),
		LostMembers: len(lost),
		Clients:     usage.Clients,
		Connections: o.Connections.Metrics(),
		Elastic:     measureJobs(o.describeJobs()),
		Compressed:  savings.Original,
		Saved:       savings.Saved,
		Frames:      subject.Links.Frames(),
		Refused:     map[string]int64{"link": subject.Links.Refused(), "gossip": subject.Cluster.Refused(), "socket": usage.RefusedClients},
		Memory: append(usage.Memory,
			metrics.Memory{Pool: "store", Used: store.UsedBytes, Limit: store.LimitBytes},
			metrics.Memory{Pool: "recordings", Used: o.Recorder.Bytes(), Limit: recording.MaxBytes},
		),
	}

	for _, l := range subject.Links.Links() {
		s.Links = append(s.Links, metrics.Link{
			Peer: l.Peer, Tag: l.Tag, Role: string(l.Role), Transport: string(l.Transport), Interface: l.Interface,
			SentBytes: l.SentBytes, SentChunks: l.SentChunks, ReceivedBytes: l.ReceivedBytes, ReceivedChunks: l.ReceivedChunks, SavedBytes: l.SavedBytes,
			State: stateOf(l), Rate: l.Rate, RTT: l.RTT, Retransmits: l.Retransmits, ResentChunks: l.ResentChunks, Queued: l.Queued,
		})
	}

	s.Paths = o.measurePaths(live, s.Links)

	for _, r := range subject.Node.Ranks() {
		if r.formed() {
			pending, queued := r.Stream.Counts()
			s.Streams = append(s.Streams, metrics.Stream{Group: r.Group, Rank: r.Rank, Queued: queued, Pending: pending, Oldest: r.Stream.Age()})
		}
	}
	return s
}

package daemon

import (
	"p2pd/internal/collective"
	"p2pd/internal/proto"
	"p2pd/internal/schedule"
	"p2pd/internal/trace"
	"p2pd/internal/transfer"
	"p2pd/internal/version"
	"p2pd/metrics"
)

func (d *Daemon) newMetrics() *metrics.Collector {
	operations, causes := []string{"join", "publish", "fetch", trace.Send.String(), trace.Recv.String()}, []string{}
	for kind := schedule.Barrier; kind.Valid(); kind++ {
		operations = append(operations, kind.String())
	}
	for code := proto.Cancelled; code <= proto.Failed; code++ {
		causes = append(causes, code.String())
	}
	return metrics.New(version.String(), operations, causes, d.snapshot)
}

func (d *Daemon) count(operation string, code proto.Code, bytes int64) {
	if code == proto.OK {
		d.metrics.Succeeded(operation, bytes)
	} else {
		d.metrics.Failed(operation, code.String())
	}
}

func (d *Daemon) ended(r *trace.Record) {
	operation := r.Operation.String()
	if d.count(operation, r.Code, r.Bytes); r.Code == proto.OK {
		d.metrics.Took(operation, r.Started-r.Submitted, r.Ended-r.Submitted)
	}
}

func (d *Daemon) snapshot() metrics.Snapshot {
	live, lost := d.cluster.Members()
	savings := d.links.Savings()
	s := metrics.Snapshot{Members: len(live), LostMembers: len(lost), Compressed: savings.Original, Saved: savings.Saved}
	s.Refused = map[string]int64{"link": d.links.Refused(), "gossip": d.cluster.Refused(), "socket": d.refused.Load()}
	for _, l := range d.links.Links() {
		s.Links = append(s.Links, metrics.Link{
			Peer: l.Peer, Tag: l.Tag, Role: string(l.Role), Transport: string(l.Transport), Interface: l.Interface,
			SentBytes: l.SentBytes, SentChunks: l.SentChunks, ReceivedBytes: l.ReceivedBytes, ReceivedChunks: l.ReceivedChunks, SavedBytes: l.SavedBytes,
			State: stateOf(l), Rate: l.Rate, RTT: l.RTT, Retransmits: l.Retransmits, ResentChunks: l.ResentChunks, Queued: l.Queued,
		})
	}
	d.mu.Lock()
	defer d.unlock()
	s.Clients = d.clients
	stored := d.store.Status()
	s.Memory = []metrics.Memory{
		{Pool: "store", Used: stored.UsedBytes, Limit: stored.LimitBytes},
		{Pool: "transfers", Used: int64(d.engine.Stored()), Limit: transfer.MaxStore},
		{Pool: "collectives", Used: int64(d.collectives.Stored()), Limit: collective.MaxStore},
		{Pool: "recordings", Used: d.recordedBytes(), Limit: maxRecordedBytes},
	}
	for session := range d.sessions {
		for _, m := range session.members {
			if m.formed {
				pending, queued := m.stream.Counts()
				s.Streams = append(s.Streams, metrics.Stream{Group: m.claim.Group, Rank: m.claim.Rank, Queued: queued, Pending: pending, Oldest: m.stream.Age()})
			}
		}
	}
	return s
}

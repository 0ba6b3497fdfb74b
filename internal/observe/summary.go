package observe

// This is the short account that a node gives of its groups and jobs, from which any node makes the status of the cluster.

import (
	"cmp"
	"context"
	"encoding/json"
	"maps"
	"slices"
	"time"

	"p2pd/internal/observe/diagnose"
	"p2pd/internal/peer"
	"p2pd/internal/proto"
)

var (
	summaryTopic = peer.Topic[summaryRequest, nodeSummary]{Name: "status.summary", FailFast: true, Idempotent: true}
	jobsTopic    = peer.Topic[[]jobKey, []proto.ElasticStatus]{Name: "status.jobs"}
)

// All nodes together send about summariesBytes of groups, and each has a share between these bounds.
const (
	summariesBytes                      = 16 << 20
	leastSummaryBytes, mostSummaryBytes = 32 << 10, 1 << 20
)

type summaryRequest struct {
	// Name, unless it is empty, asks only for the groups that have it as their name, family or description.
	Name string `json:",omitempty"`
	// Nodes is how many are being asked.
	Nodes int
}

type nodeSummary struct {
	// Groups has the longest waits first.
	Groups []*diagnose.Summary `json:",omitempty"`
	// Unlisted counts those that did not fit. Of a group's nodes, only that of rank 0 counts it.
	Unlisted        int                 `json:",omitempty"`
	Jobs            []jobSummary        `json:",omitempty"`
	Fetches         []proto.FetchStatus `json:",omitempty"`
	UnlistedFetches int                 `json:",omitempty"`
	// ConnectionWait is the longest wait of NCCL's connections.
	ConnectionWait time.Duration `json:",omitempty"`
}

// jobKey has no ID while the job is being searched for.
type jobKey struct{ Name, ID string }

func keyOf(job proto.ElasticStatus) jobKey { return jobKey{job.Name, job.ID} }

type jobSummary struct {
	Key   jobKey
	State string
	Step  uint64
}

func (o *Observer) answerSummary(_ context.Context, _ string, request summaryRequest) (nodeSummary, error) {
	groups := summarizeGroups(o.ranksNamed(request.Name))
	share := min(max(summariesBytes/max(request.Nodes, 1), leastSummaryBytes), mostSummaryBytes)
	summary := nodeSummary{Groups: fit(groups, share)}
	for _, group := range groups[len(summary.Groups):] {
		if slices.ContainsFunc(group.Ranks, func(r diagnose.HeldRank) bool { return r.Rank == 0 }) {
			summary.Unlisted++
		}
	}
	if request.Name != "" {
		return summary, nil
	}

	summary.Fetches, summary.UnlistedFetches = mostTellingFetches(o.subject.Store.Fetches(), reportedFetchesBytes)
	for _, job := range o.describeJobs() {
		summary.Jobs = append(summary.Jobs, jobSummary{keyOf(job), job.State, job.Step})
	}
	for _, end := range o.Connections.Ends() {
		summary.ConnectionWait = max(summary.ConnectionWait, end.Waiting, end.Unpolled)
	}
	return summary, nil
}

func (o *Observer) answerJobs(_ context.Context, _ string, wanted []jobKey) ([]proto.ElasticStatus, error) {
	isUnwanted := func(job proto.ElasticStatus) bool { return !slices.Contains(wanted, keyOf(job)) }
	return slices.DeleteFunc(o.describeJobs(), isUnwanted), nil
}

// ranksNamed returns all of the node's ranks if the name is empty.
func (o *Observer) ranksNamed(name string) []Rank {
	isOther := func(r Rank) bool {
		return name != "" && name != r.Group && name != r.Label.Family && name != r.Label.Description
	}
	return slices.DeleteFunc(o.subject.Node.Ranks(), isOther)
}

// summarizeGroups puts the longest waits first.
func summarizeGroups(ranks []Rank) []*diagnose.Summary {
	groups := map[diagnose.Identity]*diagnose.Summary{}
	for _, r := range ranks {
		identity := diagnose.Identity{Name: r.Group, Epoch: r.Epoch, Size: r.Size}
		group := groups[identity]
		if group == nil {
			group = &diagnose.Summary{Name: r.Group, Epoch: r.Epoch, Size: r.Size}
			groups[identity] = group
		}
		group.Description = cmp.Or(group.Description, r.Label.Description)
		group.Family = cmp.Or(group.Family, r.Label.Family)
		if group.Roles == nil {
			group.Roles = r.Label.Roles
		}
		group.Ranks = append(group.Ranks, diagnose.HeldRank{Rank: r.Rank, PID: r.PID})
		group.Waited = max(group.Waited, r.longestWait())
	}
	return slices.SortedFunc(maps.Values(groups), (*diagnose.Summary).Compare)
}

// fit returns as many of the first items as take no more than so many bytes of JSON.
func fit[T any](items []T, bytes int) []T {
	for i, item := range items {
		bytes -= encodedSize(item)
		if bytes < 0 {
			return items[:i]
		}
	}
	return items
}

func encodedSize(item any) int {
	encoded, _ := json.Marshal(item) // An item with no encoding fails the whole answer later.
	return len(encoded) + len(",")
}

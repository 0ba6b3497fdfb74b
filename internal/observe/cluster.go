package observe

// The status of the cluster is gathered by the node that is asked for it, in two steps. First every live node gives a
// summary. Then, only if something waits or there are elastic jobs, the nodes concerned are asked for the details.

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"sync"

	"p2pd/internal/observe/diagnose"
	"p2pd/internal/proto"
)

// These keep a status within one answer.
const (
	maxGroupsBytes, maxJobsBytes, maxDiagnosesBytes = 512 << 10, 256 << 10, 256 << 10
	maxListedGroups, maxListedJobs                  = 256, 32
	// maxDiagnoses is how many groups a plain status describes rank by rank.
	maxDiagnoses = 3
	// maxWaitingNodes is how many nodes' NCCL connections are followed.
	maxWaitingNodes = 64
)

// clusterView is the result of asking the cluster once. Several statuses may share it, so it never changes.
type clusterView struct {
	status    proto.ClusterStatus
	diagnoses []proto.Diagnosis
	holdups   []proto.Holdup
}

func (o *Observer) surveyCluster(ctx context.Context) *clusterView {
	t := o.newTracer(statusTimeout)
	summaries := o.askSummaries(ctx, t, "")
	view := &clusterView{status: proto.ClusterStatus{Answered: len(summaries), Silent: []proto.SilentNode{}}}

	// The three parts run together, so that their waits for silent nodes do not add up. Each sets fields of its own.
	silent := maps.Clone(t.silent)
	var parts sync.WaitGroup
	parts.Go(func() { view.holdups = o.followConnections(ctx, summaries, silent) })
	parts.Go(func() { view.status.Elastic, view.status.UnlistedElastic = o.gatherJobs(ctx, summaries) })
	view.addGroups(ctx, t, summaries)
	view.status.Fetches, view.status.UnlistedFetches = o.othersFetches(summaries)
	parts.Wait()

	for _, node := range slices.Sorted(maps.Keys(t.silent)) {
		view.status.Silent = append(view.status.Silent, proto.SilentNode{Node: node, Cause: clipTrouble(t.silent[node])})
	}
	return view
}

// askSummaries asks every live node about the groups of a name, or about everything if that is empty.
func (o *Observer) askSummaries(ctx context.Context, t *tracer, name string) map[string]nodeSummary {
	live, _ := o.subject.Cluster.Members()
	questions := map[string]summaryRequest{}
	for _, m := range live {
		questions[m.Name] = summaryRequest{Name: name, Nodes: len(live)}
	}
	return askEach(ctx, t, summaryTopic, questions)
}

func mergeGroups(summaries map[string]nodeSummary) (groups []*diagnose.Summary, unlisted int) {
	byNode := map[string][]*diagnose.Summary{}
	for node, summary := range summaries {
		byNode[node] = summary.Groups
		unlisted += summary.Unlisted
	}
	return diagnose.Merge(byNode), unlisted
}

func (v *clusterView) addGroups(ctx context.Context, t *tracer, summaries map[string]nodeSummary) {
	groups, unlisted := mergeGroups(summaries)
	chosen := diagnose.Choose(groups, diagnose.StuckAfter)
	chains := t.diagnose(ctx, chosen)

	entries := diagnose.Overview(groups, chains)
	v.status.Groups = fit(entries[:min(len(entries), maxListedGroups)], maxGroupsBytes)
	v.status.UnlistedGroups = unlisted + len(entries) - len(v.status.Groups)

	for _, group := range chosen {
		if group.Formed() && chains[group] != nil && len(v.diagnoses) < maxDiagnoses {
			v.diagnoses = append(v.diagnoses, chains[group].Diagnosis)
		}
	}
	v.diagnoses = fit(v.diagnoses, maxDiagnosesBytes)
}

// followConnections starts from the nodes whose NCCL connections have waited longest.
func (o *Observer) followConnections(ctx context.Context, summaries map[string]nodeSummary, silent map[string]string) []proto.Holdup {
	isFine := func(node string) bool { return summaries[node].ConnectionWait < diagnose.MinWait }
	waiting := slices.DeleteFunc(slices.Sorted(maps.Keys(summaries)), isFine)
	slices.SortStableFunc(waiting, func(a, b string) int { return cmp.Compare(summaries[b].ConnectionWait, summaries[a].ConnectionWait) })
	waiting = waiting[:min(len(waiting), maxWaitingNodes)]

	survey := diagnose.NewConnections()
	for node, cause := range silent {
		survey.AddSilent(node, cause)
	}
	survey.Want(waiting)
	o.askAwaited(ctx, survey)
	return survey.Holdups(waiting...)
}

// jobSource is a node that knows an elastic job.
type jobSource struct {
	node string
	jobSummary
}

// knowsMore prefers a node on which the job runs, since one that is cut off from the majority has an old view of it.
func (s jobSource) knowsMore(other jobSource) bool {
	if s.isRunning() != other.isRunning() {
		return s.isRunning()
	}
	return s.Step > other.Step
}

func (s jobSource) isRunning() bool { return s.State == "running" }

// gatherJobs asks one node about each elastic job that this node has no part in. Those that are not running come first.
func (o *Observer) gatherJobs(ctx context.Context, summaries map[string]nodeSummary) (jobs []proto.ElasticStatus, unlisted int) {
	best := map[jobKey]jobSource{}
	for _, node := range slices.Sorted(maps.Keys(summaries)) {
		for _, job := range summaries[node].Jobs {
			source := jobSource{node, job}
			if earlier, known := best[job.Key]; !known || source.knowsMore(earlier) {
				best[job.Key] = source
			}
		}
	}
	for _, job := range summaries[o.name].Jobs {
		delete(best, job.Key)
	}

	sources := slices.SortedFunc(maps.Values(best), func(a, b jobSource) int {
		return cmp.Or(falseFirst(a.isRunning(), b.isRunning()), cmp.Compare(a.Key.Name, b.Key.Name), cmp.Compare(a.Key.ID, b.Key.ID))
	})
	sources = sources[:min(len(sources), maxListedJobs)]
	questions := map[string][]jobKey{}
	for _, source := range sources {
		questions[source.node] = append(questions[source.node], source.Key)
	}
	answers := askEach(ctx, o.newTracer(statusTimeout), jobsTopic, questions)

	jobs = []proto.ElasticStatus{}
	for _, source := range sources {
		answer := answers[source.node]
		i := slices.IndexFunc(answer, func(job proto.ElasticStatus) bool { return keyOf(job) == source.Key })
		if i >= 0 {
			jobs = append(jobs, answer[i])
		}
	}
	jobs = fit(jobs, maxJobsBytes)
	return jobs, len(best) - len(jobs)
}

func falseFirst(a, b bool) int {
	switch {
	case a == b:
		return 0
	case b:
		return -1
	}
	return 1
}

package folder

// Loaders choose a checkpoint's files by name, so an old file that stays beside new ones can be loaded in their place:
//
//	transformers  model.safetensors, else its index, else pytorch_model.bin, else its index; then any adapter_config.json is applied.
//	              tokenizer.json comes before a vocabulary, and chat_template.jinja before the template in tokenizer_config.json.
//	diffusers     the index of diffusion_pytorch_model.safetensors, else that file, else the same for .bin
//	peft          adapter_model.safetensors, else adapter_model.bin
//	vLLM          consolidated*.safetensors, else every *.safetensors (that an index names), else every *.bin, else every *.pt
//	torch.distributed.checkpoint
//	              .metadata, else each rank's __N.metadata, and only the *.distcp that those name; as Hugging Face's, every *.safetensors

import (
	"maps"
	"regexp"
	"slices"
	"strings"
)

var (
	shardNumber = regexp.MustCompile(`-\d+(-of-\d+)`)
	digits      = regexp.MustCompile(`\d+`)
	indexName   = regexp.MustCompile(`^(.+)(\.safetensors|\.bin)(\.[^.]+)?\.index(\.[^.]+)?\.json$`)
	weightsName = regexp.MustCompile(`^([^.]+)(\..+)?\.(safetensors|bin|pt|h5|msgpack)$`)

	// standardNames are those that loaders look for, less any variant and shard number.
	standardNames = []string{
		"model.safetensors", "pytorch_model.bin", "tf_model.h5", "flax_model.msgpack",
		"diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.bin",
		"adapter_model.safetensors", "adapter_model.bin", "consolidated.safetensors",
	}
	// trainerState is what vLLM knows not to be weights.
	trainerState = []string{"training_args.bin", "optimizer.bin", "optimizer.pt", "scheduler.pt", "scaler.pt"}
	// globOrder is the formats of which vLLM reads every file, the one that it prefers first.
	globOrder = []string{"safetensors", "bin", "pt"}

	// overrides maps a file to those that a loader ignores, or reads only in part, if that one is there.
	overrides = map[string]*regexp.Regexp{
		"tokenizer.json":      regexp.MustCompile(`^(tokenizer\.model|spiece\.model|vocab\.json|vocab\.txt)$`),
		"chat_template.jinja": regexp.MustCompile(`^tokenizer_config\.json$`),
		dcpMetadata:           regexp.MustCompile(`^__\d+\.metadata$`),
	}
)

const (
	modelConfig   = "config.json"
	adapterStem   = "adapter_model"
	adapterConfig = "adapter_config.json"
	dcpMetadata   = ".metadata"
)

// weightSet is one model in one format: a file, or shards and their index.
type weightSet struct{ stem, variant, format string }

// weights is what a file's name says about it.
type weights struct {
	weightSet
	shards string // "-of-00002" for a shard
	index  bool
}

func parseWeights(name string) (w weights, ok bool) {
	if strings.HasPrefix(name, ".") || slices.Contains(trainerState, name) {
		return w, false
	}
	if m := indexName.FindStringSubmatch(name); m != nil {
		w.index = true
		name = m[1] + m[3] + m[4] + m[2]
	} else if m := shardNumber.FindStringSubmatch(name); m != nil {
		w.shards = m[1]
		name = strings.Replace(name, m[0], "", 1)
	}
	m := weightsName.FindStringSubmatch(name)
	if m == nil {
		return w, false
	}
	w.weightSet = weightSet{stem: m[1], variant: m[2], format: m[3]}
	return w, true
}

// standard reports whether a loader looks for this very name.
func (w weights) standard() bool {
	return w.index || slices.Contains(standardNames, w.stem+"."+w.format)
}

// certain reports whether the name alone shows that this is a model. Much else is called .bin or .pt.
func (w weights) certain() bool {
	return w.standard() || w.format == "safetensors"
}

// completes reports whether two files can be parts of one sharded checkpoint.
func (w weights) completes(other weights) bool {
	sharded := (w.index || w.shards != "") && (other.index || other.shards != "")
	return sharded && w.weightSet == other.weightSet && (w.index || other.index || w.shards == other.shards)
}

// mix is the names that one folder would hold after an arrival.
type mix struct {
	coming   map[string]bool // true for one that replaces a file
	staying  []string
	oneFile  bool // the source is a file, so what stays is not known to be missing from it
	newModel bool // the source has weights, here or in another folder
}

// confusing returns the staying files that a loader could take with the coming ones, or in their place.
func (m mix) confusing() (names []string) {
	if len(m.staying) == 0 {
		return nil
	}
	coming := m.comingWeights()
	for _, name := range m.staying {
		if m.overridesComing(name) || m.rivals(name, coming) {
			names = append(names, name)
		}
	}
	return names
}

func (m mix) comes(name string) bool {
	_, found := m.coming[name]
	return found
}

func (m mix) overridesComing(name string) bool {
	if m.oneFile || overrides[name] == nil {
		return false
	}
	for coming, replaces := range m.coming {
		movesOffsets := name == dcpMetadata && replaces && strings.HasSuffix(coming, ".distcp")
		if movesOffsets || overrides[name].MatchString(coming) {
			return true
		}
	}
	return false
}

// comingWeights is what a staying file is compared with, so that the comparison takes no time for each coming file.
type comingWeights struct {
	kinds    []weights          // of the standard names; at most maxKinds
	replaced map[weightSet]bool // those of which a file is replaced
	series   map[string]bool    // the names of the files that are replaced, less their numbers
	any      bool
	base     bool // some are not an adapter's
	rank     int  // in globOrder of the most preferred, or its length
	globbed  bool // this is a model's folder, so vLLM would read files of any name
}

// maxKinds is far more than the formats and variants of any one model.
const maxKinds = 256

func (m mix) comingWeights() comingWeights {
	c := comingWeights{replaced: map[weightSet]bool{}, series: map[string]bool{}, rank: len(globOrder)}
	configComes := m.comes(modelConfig)
	c.globbed = configComes || slices.Contains(m.staying, modelConfig)
	for _, name := range slices.Sorted(maps.Keys(m.coming)) {
		w, ok := parseWeights(name)
		rank := slices.Index(globOrder, w.format)
		// A lone safetensors file may be one of a collection, and a .bin or a .pt without a config may be anything.
		counts := w.standard() || w.certain() && (c.globbed || !m.oneFile) || configComes && rank >= 0
		if !ok || !counts {
			continue
		}
		c.any = true
		c.base = c.base || w.stem != adapterStem
		c.replaced[w.weightSet] = c.replaced[w.weightSet] || m.coming[name]
		if m.coming[name] {
			c.series[withoutNumbers(name)] = true
		}
		if rank >= 0 {
			c.rank = min(c.rank, rank)
		}
		if (w.standard() || w.shards != "") && len(c.kinds) < maxKinds && !slices.Contains(c.kinds, w) {
			c.kinds = append(c.kinds, w)
		}
	}
	if !c.any && m.newModel && configComes { // it would be read with the old weights
		c.any, c.base = true, true
	}
	return c
}

func withoutNumbers(name string) string { return digits.ReplaceAllString(name, "") }

// rivals reports whether a staying file is of another checkpoint than the coming weights.
func (m mix) rivals(name string, coming comingWeights) bool {
	if name == adapterConfig {
		return coming.base && (!m.oneFile || len(coming.kinds) > 0)
	}
	old, ok := parseWeights(name)
	rank := slices.Index(globOrder, old.format)
	globbed := coming.globbed && rank >= 0 && rank <= coming.rank
	switch {
	case !ok || !coming.any:
		return false
	case !coming.base: // an adapter may lie beside its base model
		return old.stem == adapterStem
	case slices.ContainsFunc(coming.kinds, old.completes):
		// Shards may be gathered from several nodes, or one sent again. A folder that replaces only some makes a mix of two versions.
		return !m.oneFile && coming.replaced[old.weightSet]
	case m.oneFile:
		sameVariant := slices.ContainsFunc(coming.kinds, func(w weights) bool { return w.variant == old.variant })
		return globbed || old.standard() && sameVariant
	case !coming.globbed && len(coming.kinds) == 0:
		// With no config and no standard name this is a collection, such as of LoRAs, unless it replaces part of a numbered series.
		return old.standard() || old.certain() && (old.shards != "" || coming.series[withoutNumbers(name)])
	}
	return globbed || old.standard() || old.format == "safetensors"
}

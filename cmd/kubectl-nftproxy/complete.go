package main

import (
	"context"
	"maps"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
)

// completerName is the program that kubectl runs to complete this plugin's arguments:
// https://github.com/kubernetes/sample-cli-plugin#shell-completion. This binary does that job when it is run by that
// name.
const completerName = "kubectl_complete-nftproxy"

// completionTimeout keeps the shell from hanging on a cluster that is out of reach.
const completionTimeout = 3 * time.Second

// arguments returns the arguments for the root command. When run as the completer, it asks cobra to complete them
// instead.
func arguments(commandLine []string) []string {
	if strings.TrimSuffix(filepath.Base(commandLine[0]), ".exe") == completerName {
		return append([]string{cobra.ShellCompRequestCmd}, commandLine[1:]...)
	}
	return commandLine[1:]
}

func completeFlag(cmd *cobra.Command, name string, complete cobra.CompletionFunc) {
	cobra.CheckErr(cmd.RegisterFlagCompletionFunc(name, complete))
}

func offer(names []string, prefix, typed string) (matches []string, _ cobra.ShellCompDirective) {
	for _, name := range names {
		if strings.HasPrefix(prefix+name, typed) {
			matches = append(matches, prefix+name)
		}
	}
	return matches, cobra.ShellCompDirectiveNoFileComp
}

// names lists the objects of a resource for completion. It returns none on an error, which a shell has no place to
// show.
func (k *kubeFlags) names(cmd *cobra.Command, namespace, resource string) []string {
	client, err := k.client()
	if err != nil {
		return nil
	}
	ctx, cancel := context.WithTimeout(cmd.Context(), completionTimeout)
	defer cancel()
	names, _ := client.Names(ctx, namespace, resource)
	return names
}

func (k *kubeFlags) completeService(cmd *cobra.Command, args []string, typed string) ([]string, cobra.ShellCompDirective) {
	before, _, qualified := strings.Cut(typed, "/")
	prefix := ""
	if qualified {
		prefix = before + "/"
	}
	t, err := k.target(prefix + "any")
	if err != nil || len(args) > 0 {
		return offer(nil, "", "")
	}
	return offer(k.names(cmd, t.Name.Namespace, "services"), prefix, typed)
}

func (k *kubeFlags) completePod(cmd *cobra.Command, _ []string, typed string) ([]string, cobra.ShellCompDirective) {
	pod, err := k.podName(typed)
	if err != nil {
		return offer(nil, "", "")
	}
	return offer(k.names(cmd, pod.Namespace, "pods"), strings.TrimSuffix(typed, pod.Name), typed)
}

func (k *kubeFlags) completeNode(cmd *cobra.Command, _ []string, typed string) ([]string, cobra.ShellCompDirective) {
	return offer(k.names(cmd, "", "nodes"), "", typed)
}

func (k *kubeFlags) completeNamespace(cmd *cobra.Command, _ []string, typed string) ([]string, cobra.ShellCompDirective) {
	return offer(k.names(cmd, "", "namespaces"), "", typed)
}

func (k *kubeFlags) completeContext(_ *cobra.Command, _ []string, typed string) ([]string, cobra.ShellCompDirective) {
	config, _ := k.config().RawConfig() // a broken file has no contexts
	return offer(slices.Sorted(maps.Keys(config.Contexts)), "", typed)
}

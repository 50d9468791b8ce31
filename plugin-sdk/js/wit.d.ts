// The host's interfaces, which the build provides. Only the SDK imports them.
declare module 'fairing:plugin/*';

from hostengine.worker.process import serve

serve()

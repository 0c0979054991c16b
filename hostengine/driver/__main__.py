import sys

from hostengine.driver.process import serve

serve(sys.argv[1:])
